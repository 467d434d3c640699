"""Prompt prefixes that later requests can resume from.

Latent pages alone cannot resume a hybrid model: it also needs the recurrent state and the
convolution window at the same token. So the unit here is a snapshot slot together with the whole
pages before it. Those pages are full, and nobody writes them again.
"""

import bisect
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from trtllm_kimi.executor.chains import Chains
from trtllm_kimi.executor.pages import SharedPages
from trtllm_kimi.free_list import FreeList


@dataclass(eq=False)
class Prefix:
    """A snapshot, the pages before it, and the key of their tokens."""

    slot: int
    pages: np.ndarray
    key: bytes


def page_keys(tokens: np.ndarray, tokens_per_block: int) -> list[bytes]:
    """Return, for each full page of `tokens`, a digest of everything up to its end."""
    digest, keys = hashlib.sha256(), []
    for end in range(tokens_per_block, len(tokens) + 1, tokens_per_block):
        digest.update(tokens[end - tokens_per_block : end].tobytes())
        keys.append(digest.digest())
    return keys


class PrefixCache:
    """Holds up to `capacity` prefixes, and evicts the least recently used."""

    def __init__(self, capacity: int, slots: FreeList, pages: SharedPages) -> None:
        self.capacity = capacity
        self.prefixes: OrderedDict[bytes, Prefix] = OrderedDict()  # Oldest first.
        self.num_published = 0
        self._num_evictions = 0
        self._slots = slots
        self._pages = pages
        self._known_keys = Chains()
        # The step being scheduled reads or writes these, so they must outlive it.
        self._being_read: set[Prefix] = set()
        self._being_written: list[Prefix] = []

    def find(self, keys: list[bytes]) -> Prefix | None:
        """Return the longest prefix of the tokens with these `keys` that is ready to be read."""
        found = (self.prefixes.get(keys[i]) for i in reversed(range(self.count_known_pages(keys))))
        return next((p for p in found if p and p not in self._being_written), None)

    def count_known_pages(self, keys: list[bytes]) -> int:
        """Return how many leading pages some prefix has, whether or not a snapshot ends there."""
        return bisect.bisect_left(keys, True, key=lambda key: key not in self._known_keys)

    def read(self, prefix: Prefix) -> None:
        """Keep `prefix` for the coming step, and make it the last to be evicted."""
        self._being_read.add(prefix)
        self.prefixes.move_to_end(prefix.key)

    def add(self, keys: list[bytes], pages: np.ndarray, count: int) -> int | None:
        """Return the slot for the coming step to save the state after `count` pages in.

        That is None if the prefix exists or has no room.
        """
        key, oldest = keys[count - 1], None
        if key in self.prefixes:
            return None
        if len(self.prefixes) == self.capacity:
            busy = self._being_read.union(self._being_written)
            oldest = next((p for p in self.prefixes.values() if p not in busy), None)
            if oldest is None:
                return None
        # Before the eviction, which could otherwise take down the links that these then rebuild.
        self._pages.cached.hold(pages, count)
        self._known_keys.hold(keys, count)
        if oldest is not None:
            self._evict(oldest)
        [slot] = self._slots.allocate(1)
        self.prefixes[key] = Prefix(slot, pages[:count], key)
        self._being_written.append(self.prefixes[key])
        return slot

    def finish_step(self) -> int:
        """Make the step's snapshots readable, and return how many prefixes it evicted."""
        for prefix in reversed(self._being_written):  # The first added is the last evicted.
            self.prefixes.move_to_end(prefix.key)
        self.num_published += len(self._being_written)
        self._being_read.clear()
        self._being_written.clear()
        count, self._num_evictions = self._num_evictions, 0
        return count

    def make_room(self, num_pages: int) -> None:
        """Evict until `num_pages` are free, sparing prefixes that running requests hold anyway."""
        for prefix in list(self.prefixes.values()):
            if self._pages.cache.num_free >= num_pages:
                break
            if self._pages.request_counts[prefix.pages[-1]] == 0:
                self._evict(prefix)

    def _evict(self, prefix: Prefix) -> None:
        del self.prefixes[prefix.key]
        self._slots.free([prefix.slot])
        self._pages.release_prefix(prefix.pages[-1])
        self._known_keys.drop(prefix.key)
        self._num_evictions += 1
