"""Reading users' JSON files, and saying in one line what is wrong with them."""

import json
import reprlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

# Bad syntax, an integer of thousands of digits, and nesting deeper than the stack.
PARSE_ERRORS = (ValueError, RecursionError)


def decode(data: bytes, source: object) -> str:
    """Return a JSON file's text, whichever UTF encoding and byte-order mark it has."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object that a file holds."""
    text = decode(path.read_bytes(), path)
    try:
        value = json.loads(text)
    except PARSE_ERRORS as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def describe(error: ValidationError) -> str:
    """Name each refused field, with the reason and the value."""
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"])
        elif problem["type"] == "missing":
            reason = "missing"
        else:
            rule, value = problem["msg"], reprlib.repr(problem["input"])
            reason = f"{rule[0].lower()}{rule[1:]}, got {value}"
        problems.append(f"{field}: {reason}" if field else reason)
    return "; ".join(problems)
