"""Ownership of a pool's numbered entries: latent pages, or recurrent-state slots."""

from collections.abc import Iterable


class FreeList:
    """Hands out the ids in `range(capacity)`. A call that raises changes nothing."""

    def __init__(self, capacity: int, noun: str) -> None:
        if capacity < 1:
            raise ValueError(f"a cache needs a positive number of {noun}, got {capacity}")
        self.capacity = capacity
        self._noun = noun
        self.free_all()

    def free_all(self) -> None:
        """Take back every id, even after an interrupted `allocate` or `free`."""
        self._free = list(range(self.capacity - 1, -1, -1))
        self._held: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        """Take `count` free ids. Their entries hold whatever was last written there."""
        if not 0 <= count <= len(self._free):
            raise ValueError(
                f"cannot allocate {count} {self._noun}: {self.num_free} of {self.capacity} are free"
            )
        ids = [self._free.pop() for _ in range(count)]
        self._held.update(ids)
        return ids

    def free(self, ids: Iterable[int]) -> None:
        """Give back held ids."""
        ids = [int(i) for i in ids]
        if len(self._held.intersection(ids)) != len(ids):
            raise ValueError(f"cannot free {self._noun} {ids}: each must be held, and listed once")
        self._held.difference_update(ids)
        self._free.extend(reversed(ids))
