"""Prompt files: JSON objects with `prompt` or `prompt_token_ids`, one a line or in an array."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtllm_kimi.json_files import PARSE_ERRORS, read_text

_KINDS = {"prompt": str, "prompt_token_ids": list}
_START_OF_VALUE = re.compile(r"[^\s\ufeff]")  # Joined files have a byte-order mark each.


def read_prompts(path: Path) -> list[str | list[int]]:
    """Return the file's prompts. Other keys of its objects are ignored."""
    prompts: list[str | list[int]] = []
    for value in _values(path):
        for record in value if isinstance(value, list) else [value]:
            prompts.append(_prompt(record, f"{path}, record {len(prompts) + 1}"))
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _values(path: Path) -> Iterator[Any]:
    text, decoder, end = read_text(path), json.JSONDecoder(), 0
    while start := _START_OF_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except PARSE_ERRORS as error:
            raise ValueError(
                f'{path} is not JSON ({error}); each line should be like {{"prompt": "Hello"}}'
            ) from None
        yield value


def _prompt(record: Any, where: str) -> str | list[int]:
    fields = record if isinstance(record, dict) else {}
    keys = [key for key in _KINDS if fields.get(key) is not None]
    if len(keys) != 1:
        raise ValueError(f"{where} must be an object with one of {' and '.join(_KINDS)}")
    [key] = keys
    if not isinstance(record[key], _KINDS[key]):
        kind, value = _KINDS[key].__name__, reprlib.repr(record[key])
        raise ValueError(f"{where}: {key} must be a {kind}, got {value}")
    return record[key]
