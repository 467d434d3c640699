"""Who holds which slot and which pages."""

from dataclasses import dataclass

import numpy as np

from trtllm_kimi.attention_backend.cache import PagedLatentCache
from trtllm_kimi.executor.pages import SharedPages
from trtllm_kimi.executor.prefix_cache import PrefixCache, page_keys
from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.executor.step import Row
from trtllm_kimi.free_list import FreeList


@dataclass
class _Reuse:
    """What a prompt takes from the prefix cache and gives to it."""

    keys: list[bytes]
    source_slot: int = -1
    branch_page: int = 0  # The prompt leaves every cached prefix after this many pages.


class ResourceManager:
    """Gives a request its slot and every page that it can need, or nothing.

    So a running request never waits and is never preempted. Of the state slots, `max_running`
    are for requests and the rest for snapshots.
    """

    def __init__(self, args: LlmArgs, slots: FreeList, latent_cache: PagedLatentCache) -> None:
        slots.free_all()
        latent_cache.free_all()
        self.slots = slots
        self.pages = SharedPages(latent_cache)
        self.prefix_cache = PrefixCache(slots.capacity - args.max_running, slots, self.pages)
        self._max_draft_len = args.max_draft_len
        self._config = args.kv_cache_config
        self._reuse: dict[Request, _Reuse] = {}
        self._refused: tuple[Request, int] | None = None

    def check_fits(self, request: Request) -> None:
        """Refuse a request that would wait for ever."""
        needed, cache = self._pages_needed(request), self.pages.cache
        if needed > cache.capacity:
            raise ValueError(
                f"{request.prompt_len} prompt tokens and up to "
                f"{request.max_length - request.prompt_len} new ones need {needed} pages of "
                f"{cache.tokens_per_block} tokens, but the cache has {cache.capacity}; "
                "lower max_tokens or raise kv_cache_config.max_tokens"
            )

    def admit(self, request: Request) -> bool:
        """Reserve all that `request` needs, if possible. Its first row must join this step."""
        attempt = (request, self.prefix_cache.num_published)
        if attempt == self._refused:  # Only a release or a new snapshot can change the answer.
            return False
        if request not in self._reuse:
            # The last prompt token is always run, for its logits.
            reusable = request.tokens[: -1 if self._config.enable_block_reuse else 0]
            self._reuse[request] = _Reuse(page_keys(reusable, self._config.tokens_per_block))
        reuse = self._reuse[request]
        hit = None if request.params.needs_context_logits else self.prefix_cache.find(reuse.keys)
        shared = hit.pages if hit else np.empty(0, dtype=np.int32)
        count = self._pages_needed(request) - len(shared)
        if not self.pages.can_assure(count, beside=shared):
            self._refused = attempt
            return False

        reuse.branch_page = self.prefix_cache.count_known_pages(reuse.keys)
        if hit:
            self.prefix_cache.read(hit)
            reuse.source_slot = hit.slot
        self.pages.request_counts[shared] += 1
        self.prefix_cache.make_room(count)
        own = np.array(self.pages.cache.allocate(count), dtype=np.int32)
        self.pages.request_counts[own] += 1
        request.pages = np.concatenate([shared, own])
        [request.slot] = self.slots.allocate(1)
        request.num_cached = request.num_reused = len(shared) * self._config.tokens_per_block
        return True

    def context_row(self, request: Request, budget: int) -> Row:
        """Return the next `budget` prompt tokens at most, with the snapshots to take in them."""
        reuse, start = self._reuse[request], request.num_cached
        row = Row(request.tokens[start : start + budget], start, request.slot, request.pages)
        if start == request.num_reused:
            row.source_slot = reuse.source_slot
        page_size = self._config.tokens_per_block
        for count in self._snapshot_pages(reuse, start, start + len(row.token_ids)):
            slot = self.prefix_cache.add(reuse.keys, request.pages, count)
            if slot is not None:
                row.snapshots.append((count * page_size - start, slot))
        return row

    def release(self, request: Request) -> None:
        del self._reuse[request]
        self.slots.free([request.slot])
        self.pages.release_request(request.pages)
        self._refused = None

    def _snapshot_pages(self, reuse: _Reuse, start: int, end: int) -> list[int]:
        """Return the page counts in tokens (start, end] worth a snapshot, the most valuable first.

        Those are where the prompt branches off a known one, its last page, and every interval.
        """
        page_size = self._config.tokens_per_block
        interval = self._config.mamba_state_cache_interval // page_size
        counts = range(start // page_size + 1, min(end // page_size, len(reuse.keys)) + 1)
        special = [c for c in counts if c in (reuse.branch_page, len(reuse.keys))]
        return special + [c for c in reversed(counts) if c % interval == 0 and c not in special]

    def _pages_needed(self, request: Request) -> int:
        # The last token is sampled but never run.
        return self.pages.cache.pages_for(request.max_length - 1 + self._max_draft_len)
