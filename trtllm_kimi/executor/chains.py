"""Holding sequences that share their beginnings, at a cost in proportion to what is new."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class _Link:
    parent: Hashable | None
    holders: int = 0  # The links that follow it, and the held sequences that end with it.


class Chains:
    """A forest of items, each of which always follows the same one: pages, or their digests."""

    def __init__(self) -> None:
        self._links: dict[Hashable, _Link] = {}

    def __contains__(self, item: Hashable) -> bool:
        return item in self._links

    def hold(self, items: Sequence[Hashable] | np.ndarray, length: int) -> None:
        """Hold the sequence `items[:length]`."""
        for index in reversed(range(length)):
            if link := self._links.get(items[index]):
                link.holders += 1
                break
            self._links[items[index]] = _Link(items[index - 1] if index else None, 1)

    def drop(self, last: Hashable | None) -> list[Any]:
        """Let go of the sequence that ends with `last`, and return the items that none holds."""
        dropped = []
        while last is not None:
            link = self._links[last]
            link.holders -= 1
            if link.holders:
                break
            dropped.append(last)
            last = self._links.pop(last).parent
        return dropped
