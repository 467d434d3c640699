"""Latent pages that requests and cached prefixes hold in common."""

import numpy as np

from trtllm_kimi.attention_backend.cache import PagedLatentCache
from trtllm_kimi.executor.chains import Chains


class SharedPages:
    """Counts each page's holders, and frees the page when its last one lets go.

    Requests and prefixes are counted apart, because only a prefix can be evicted.
    """

    def __init__(self, cache: PagedLatentCache) -> None:
        self.cache = cache
        self.request_counts = np.zeros(cache.capacity, dtype=np.int32)
        self.cached = Chains()

    def can_assure(self, count: int, beside: np.ndarray) -> bool:
        """Tell whether `count` pages are free or evictable while the pages `beside` are kept."""
        held = np.count_nonzero(self.request_counts) + np.sum(self.request_counts[beside] == 0)
        return bool(held + count <= self.cache.capacity)

    def release_request(self, pages: np.ndarray) -> None:
        self.request_counts[pages] -= 1
        unheld = pages[self.request_counts[pages] == 0].tolist()
        self.cache.free(page for page in unheld if page not in self.cached)

    def release_prefix(self, last_page: int) -> None:
        uncached = self.cached.drop(last_page)
        self.cache.free(page for page in reversed(uncached) if self.request_counts[page] == 0)
