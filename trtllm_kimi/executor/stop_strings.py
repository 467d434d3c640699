"""Finding stop strings in the output's text, however they fall across tokens."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Match(NamedTuple):
    """A stop string, the text before it, and the number of tokens that have a part in that text."""

    stop: str
    text: str
    num_tokens: int


class StopStrings:
    """Decodes one request's output as it grows, a few tokens at a time."""

    def __init__(self, stops: Sequence[str], tokenizer: Any) -> None:
        self._stops, self._tokenizer = stops, tokenizer
        self._text = ""
        # Where whole characters end, in tokens and in `_text`.
        self._token_ends, self._text_ends = [0], [0]

    def special_ids(self) -> dict[int, str]:
        """Return the stops that are special tokens, which leave no text to be found."""
        encoded = {s: self._tokenizer.encode(s, add_special_tokens=False) for s in self._stops}
        return {ids[0]: s for s, ids in encoded.items() if len(ids) == 1 and not self._decode(ids)}

    def find(self, output: np.ndarray) -> Match | None:
        """Take in the last of the ids `output`, and return the first stop that it completes."""
        # A token's text can depend on the one before, so that one is decoded with it.
        start, known = self._token_ends[-2:][0], self._token_ends[-1]
        new = self._decode(output[start:].tolist())
        new = new[len(self._decode(output[start:known].tolist())) :]
        text, seen = self._text + new, len(self._text)
        found = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops]
        if new and not new.endswith("\ufffd"):
            self._text = text
            self._token_ends.append(len(output))
            self._text_ends.append(len(text))
        if not (found := [(at, stop) for at, stop in found if at >= 0]):
            return None
        at, stop = min(found)
        ends = self._token_ends[bisect.bisect_left(self._text_ends, at) :]
        return Match(stop, text[:at], ends[0] if ends else len(output))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)
