"""Prompt files: JSON objects, one a line or in an array, with a prompt and its own settings."""

import json
import re
import reprlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trtllm_kimi import SamplingParams
from trtllm_kimi.json_files import PARSE_ERRORS, decode, describe
from trtllm_kimi.log import logger

_KINDS = {"prompt": str, "prompt_token_ids": list, "input_ids": list, "messages": list}
# As transformers, OpenAI's API and trtllm-bench's data sets spell them.
_SPELLINGS = {
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "output_tokens"), "max_tokens"),
    **dict.fromkeys(("task_id", "custom_id", "request_id"), "id"),
}
# The command prints no logits or log-probabilities.
_SETTINGS = {"id", *(name for name in SamplingParams.model_fields if "log" not in name)}
_START_OF_VALUE = re.compile(r"[^\s\ufeff]")  # Joined files have a byte-order mark each.


@dataclass
class Record:
    """A prompt, what errors call it, its parameters, and the id to print with its result."""

    prompt: Any
    where: str
    params: SamplingParams
    id: Any = None


def read_prompts(path: Path, defaults: SamplingParams) -> list[Record]:
    """Return the records of a file, or for "-" of standard input. Unknown keys get one warning."""
    is_piped = str(path) == "-"
    source = "standard input" if is_piped else path
    if is_piped and sys.stdin is None:
        raise OSError("standard input is closed")
    text = decode(sys.stdin.buffer.read() if is_piped else path.read_bytes(), source)
    records: list[Record] = []
    ignored: set[str] = set()
    for value in _values(text, source):
        for item in value if isinstance(value, list) else [value]:
            where = f"{source}, record {len(records) + 1}"
            given = item.items() if isinstance(item, dict) else ()
            fields = {key: value for key, value in given if value is not None}
            records.append(_take_record(fields, where, defaults))
            ignored.update(fields)
    if not records:
        raise ValueError(f"{source} holds no prompts")
    if ignored:
        logger.warning(f"{source}: ignoring the keys {', '.join(sorted(ignored))}")
    return records


def _values(text: str, source: object) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _START_OF_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except PARSE_ERRORS as error:
            raise ValueError(
                f'{source} is not JSON ({error}); each line should be like {{"prompt": "Hello"}}'
            ) from None
        yield value


def _take_record(fields: dict[str, Any], where: str, defaults: SamplingParams) -> Record:
    """Make a record, and remove from `fields` the keys that it uses."""
    keys = [key for key in _KINDS if key in fields]
    if keys[:2] == ["prompt", "prompt_token_ids"]:
        raise ValueError(f"{where} has both prompt and prompt_token_ids; keep one")
    if not keys:
        raise ValueError(f"{where} must be an object with one of {', '.join(_KINDS)}")
    key = keys[0]  # Data sets often keep a prompt beside the ids or the chat that was made of it.
    prompt = fields.pop(key)
    if not isinstance(prompt, _KINDS[key]):
        kind = _KINDS[key].__name__
        raise ValueError(f"{where}: {key} must be a {kind}, got {reprlib.repr(prompt)}")

    settings = {name: fields.pop(name) for name in _SETTINGS & fields.keys()}
    for spelling, name in _SPELLINGS.items():
        if spelling in fields and name not in settings:
            settings[name] = fields.pop(spelling)
    label = settings.pop("id", None)
    try:
        params = SamplingParams(**dict(defaults) | settings)
    except ValidationError as error:
        raise ValueError(f"{where}: {describe(error)}") from None
    return Record({key: prompt} if key == "messages" else prompt, where, params, label)
