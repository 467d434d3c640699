"""The description of a step, prepared once and read by every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trtllm_kimi.attention_backend.cache import KvCacheManager, PagedLatentCache
from trtllm_kimi.attention_backend.staging import StagingBuffer
from trtllm_kimi.mamba import Mamba2Metadata, RecurrentRows

Integers = Sequence[int] | np.ndarray


@dataclass(eq=False)
class AttentionMetadata:
    """One object for all steps, with TensorRT-LLM's field names.

    A batch lists its contexts first, then its generations, which all have the same number of new
    tokens. Device arrays keep their addresses from step to step, so a graph captured on one step
    replays on any other of the same shape.

    Attributes:
        max_num_requests: The most rows in a batch, padding included.
        max_num_tokens: The most new tokens in a step.
        max_seq_len: The most tokens in a request. It sets the page table's capacity.
        kv_cache_manager: The pools.
        device: Where the model runs.
        mamba_metadata_cls: The class of `mamba_metadata`; `Mamba2Metadata` by default.
        mamba_chunk_size: Passed to that class.
    """

    max_num_requests: int
    max_num_tokens: int
    max_seq_len: int
    kv_cache_manager: KvCacheManager
    device: torch.device
    mamba_metadata_cls: type | None = None
    mamba_chunk_size: int = 64

    # The step, on the host.
    seq_lens: Sequence[int] = field(init=False, default=())  # New tokens.
    num_cached_tokens: Sequence[int] = field(init=False, default=())
    num_contexts: int = field(init=False, default=0)
    num_generations: int = field(init=False, default=0)
    num_ctx_tokens: int = field(init=False, default=0)
    num_tokens: int = field(init=False, default=0)
    generation_seq_len_q: int = field(init=False, default=1)
    is_spec_dec_tree: bool = field(init=False, default=False)
    recurrent_rows: RecurrentRows | None = field(init=False, default=None)
    mamba_metadata: Any = field(init=False, default=None)

    # The step, on the device, in int32.
    # [1, max_num_requests, 2, max_blocks]. The planes for K and V are the same memory.
    kv_cache_block_offsets: torch.Tensor = field(init=False, repr=False)
    # [batch]: cached plus new tokens, and 0 for padding.
    kv_lens_cuda_runtime: torch.Tensor = field(init=False, repr=False)
    # [num_tokens]: each token's page * tokens_per_block + row, and -1 for padding.
    cache_rows: torch.Tensor = field(init=False, repr=False)
    # [num_contexts + 1] each: running sums of the contexts' new tokens, and of all their tokens.
    ctx_cu_seqlens: torch.Tensor = field(init=False, repr=False)
    ctx_cu_kv_lens: torch.Tensor = field(init=False, repr=False)
    # uint8 scratch for all layers. The attention library sizes it, outside graph capture.
    effective_workspace: torch.Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_num_requests", "max_num_tokens", "max_seq_len"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)}")
        self.device = torch.device(self.device)
        cache = self.kv_cache_manager.latent_cache
        max_blocks = 0 if cache is None else cache.pages_for(self.max_seq_len)
        words = 8 * self.max_num_tokens + 256 * self.max_num_requests + 65536
        self._staging = StagingBuffer(words, (self.max_num_requests, max_blocks), self.device)
        self.kv_cache_block_offsets = self._staging.table[None, :, None].expand(-1, -1, 2, -1)
        self.effective_workspace = torch.empty(0, dtype=torch.uint8, device=self.device)

    def stage(self, name: str, values: Integers, capacity: int) -> torch.Tensor:
        """Add a flat int32 array to the step's upload, before or during `prepare`.

        Args:
            name: Identifies the array, which has the same 16-byte aligned address in every step.
            values: This step's contents.
            capacity: The most values that any step will stage under this name.

        Returns:
            The device array. It holds `values` once `prepare` has returned, and not before.
        """
        return self._staging.stage(name, values, capacity)

    def prepare(
        self,
        seq_lens: Sequence[int],
        num_cached_tokens: Sequence[int],
        num_contexts: int,
        *,
        pages: Sequence[Integers] | None = None,
        recurrent_rows: RecurrentRows | None = None,
    ) -> None:
        """Describe the next step, with one upload and no read from the device.

        Args:
            seq_lens: Each row's new tokens.
            num_cached_tokens: Each row's tokens from earlier steps.
            num_contexts: How many of the first rows are contexts.
            pages: Each row's pages, enough for its new tokens too. An int32 array is the fastest.
                A generation with no pages is padding: it writes nothing and attends to nothing.
                Required with a latent cache.
            recurrent_rows: Each row's state slots. Required with a recurrent-state cache.
        """
        self._check_step(seq_lens, num_cached_tokens, num_contexts)
        self.seq_lens, self.num_cached_tokens = list(seq_lens), list(num_cached_tokens)
        self.num_contexts, self.num_generations = num_contexts, len(seq_lens) - num_contexts
        self.num_ctx_tokens, self.num_tokens = sum(seq_lens[:num_contexts]), sum(seq_lens)
        self.generation_seq_len_q = seq_lens[-1] if self.num_generations else 1
        self.recurrent_rows = recurrent_rows
        if self.kv_cache_manager.latent_cache is not None:
            self._stage_pages(self.kv_cache_manager.latent_cache, () if pages is None else pages)
            self._stage_contexts()
        if self.kv_cache_manager.recurrent_cache is not None:
            self._prepare_mamba_metadata()
        self._staging.upload(len(seq_lens))

    def _check_step(self, new: Sequence[int], cached: Sequence[int], num_contexts: int) -> None:
        batch = len(new)
        if not 1 <= batch <= self.max_num_requests:
            raise ValueError(f"a step takes 1 to {self.max_num_requests} requests, got {batch}")
        if len(cached) != batch:
            raise ValueError(f"num_cached_tokens must have {batch} entries, got {len(cached)}")
        if not 0 <= num_contexts <= batch:
            raise ValueError(f"num_contexts must be in [0, {batch}], got {num_contexts}")
        if min(new) < 0 or min(cached) < 0:
            raise ValueError("seq_lens and num_cached_tokens must not be negative")
        if sum(new) > self.max_num_tokens:
            raise ValueError(f"a step takes {self.max_num_tokens} tokens at most, got {sum(new)}")
        lengths = set(new[num_contexts:])
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError(f"generations must share one positive length, got {sorted(lengths)}")

    def _stage_pages(self, cache: PagedLatentCache, pages: Sequence[Integers]) -> None:
        new, table = self.seq_lens, self._staging.host_table
        if len(pages) != len(new):
            raise ValueError(f"pages must list the pages of {len(new)} rows, got {len(pages)}")
        kv_lens = np.add(self.num_cached_tokens, new)
        for row, length in enumerate(kv_lens.tolist()):
            held, needed = len(pages[row]), cache.pages_for(length)
            if held == 0 and row >= self.num_contexts:
                kv_lens[row] = 0
            elif needed <= min(held, len(table[row])):
                table[row, :needed] = pages[row][:needed]
            else:
                raise ValueError(
                    f"row {row} would reach {length} tokens, but its pages hold "
                    f"{held * cache.tokens_per_block} and max_seq_len is {self.max_seq_len}"
                )
        owner = np.repeat(np.arange(len(new)), new)
        position = np.arange(len(owner)) + (kv_lens - np.cumsum(new))[owner]  # Padding: negative.
        block, offset = np.divmod(position.clip(0), cache.tokens_per_block)
        page = table[owner, block]
        if len(stray := page[(position >= 0) & ((page < 0) | (page >= cache.capacity))]):
            raise ValueError(f"page {stray[0]} is not among the cache's {cache.capacity}")
        rows = np.where(position < 0, -1, page * cache.tokens_per_block + offset)
        self.cache_rows = self.stage("cache_rows", rows, self.max_num_tokens)
        self.kv_lens_cuda_runtime = self.stage("kv_lens", kv_lens, self.max_num_requests)

    def _stage_contexts(self) -> None:
        if self.num_contexts == 0:
            return
        new = np.cumsum([0, *self.seq_lens[: self.num_contexts]])
        cached = np.cumsum([0, *self.num_cached_tokens[: self.num_contexts]])
        self.ctx_cu_seqlens = self.stage("ctx_cu_seqlens", new, self.max_num_requests + 1)
        self.ctx_cu_kv_lens = self.stage("ctx_cu_kv_lens", new + cached, self.max_num_requests + 1)

    def _prepare_mamba_metadata(self) -> None:
        if self.mamba_metadata is None:
            self.mamba_metadata = (self.mamba_metadata_cls or Mamba2Metadata)(
                self.max_num_requests, self.mamba_chunk_size, max_num_tokens=self.max_num_tokens
            )
        self.mamba_metadata.prepare(self)
