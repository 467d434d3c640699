"""Latent pages that requests and cached prefixes hold in common."""

import numpy as np

from trtllm_kimi.attention_backend.cache import PagedLatentCache


class SharedPages:
    """Counts each page's holders, and frees the page when its last one lets go.

    Requests and prefixes are counted apart, because only a prefix can be evicted.
    """

    def __init__(self, cache: PagedLatentCache) -> None:
        self.cache = cache
        self.request_counts = np.zeros(cache.capacity, dtype=np.int32)
        self.prefix_counts = np.zeros(cache.capacity, dtype=np.int32)

    def can_assure(self, count: int, beside: np.ndarray) -> bool:
        """Tell whether `count` pages are free or evictable while the pages `beside` are kept."""
        held = np.count_nonzero(self.request_counts) + np.sum(self.request_counts[beside] == 0)
        return bool(held + count <= self.cache.capacity)

    def release(self, pages: np.ndarray, counts: np.ndarray) -> None:
        """Drop one hold on each of `pages` from `request_counts` or `prefix_counts`."""
        counts[pages] -= 1
        unheld = self.request_counts[pages] + self.prefix_counts[pages] == 0
        self.cache.free(pages[unheld].tolist())
