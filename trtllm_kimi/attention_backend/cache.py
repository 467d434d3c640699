"""The paged cache of MLA rows, and the object through which layers find their pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from trtllm_kimi.free_list import FreeList
from trtllm_kimi.ops.mla.latent import CACHE_DTYPES, ROW_DIM
from trtllm_kimi.ops.runtime.checks import check_int

if TYPE_CHECKING:
    from trtllm_kimi.mamba.cache import MambaLayerCache, RecurrentStateCache


class PagedLatentCache(FreeList):
    """A pool `[capacity, tokens_per_block, row_width]` for each MLA layer. A page id spans all."""

    def __init__(
        self,
        layer_indices: Sequence[int],
        capacity: int,
        *,
        tokens_per_block: int,
        dtype: torch.dtype,
        device: torch.device | str,
        row_width: int = ROW_DIM,
    ) -> None:
        for name, size in (("tokens_per_block", tokens_per_block), ("row_width", row_width)):
            if check_int(name, size) < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        if dtype not in CACHE_DTYPES:
            raise ValueError(f"the cache dtype must be in {CACHE_DTYPES}, got {dtype}")
        super().__init__(capacity, "pages")
        self.tokens_per_block = tokens_per_block
        self.dtype = dtype
        self._pools = {
            layer: torch.empty(capacity, tokens_per_block, row_width, dtype=dtype, device=device)
            for layer in layer_indices
        }

    @staticmethod
    def bytes_per_page(tokens_per_block: int, dtype: torch.dtype, row_width: int = ROW_DIM) -> int:
        """Return the device memory that one page takes in one layer."""
        return tokens_per_block * row_width * dtype.itemsize

    def pages_for(self, num_tokens: int) -> int:
        """Return the number of pages that hold `num_tokens` rows."""
        return -(-num_tokens // self.tokens_per_block)

    def get_buffers(self, layer_idx: int) -> torch.Tensor:
        """Return a layer's pool."""
        if layer_idx not in self._pools:
            raise ValueError(f"layer {layer_idx} has no latent pool; layers {list(self._pools)} do")
        return self._pools[layer_idx]


@dataclass(frozen=True)
class KvCacheManager:
    """A model's caches. One that the model has no layer for is None."""

    latent_cache: PagedLatentCache | None = None
    recurrent_cache: "RecurrentStateCache | None" = None

    def get_buffers(self, layer_idx: int) -> torch.Tensor:
        """Return an MLA layer's pool."""
        if self.latent_cache is None:
            raise ValueError(f"layer {layer_idx} needs a latent cache, and there is none")
        return self.latent_cache.get_buffers(layer_idx)

    def mamba_layer_cache(self, layer_idx: int) -> "MambaLayerCache":
        """Return a recurrent layer's pools."""
        if self.recurrent_cache is None:
            raise ValueError(f"layer {layer_idx} needs a recurrent-state cache, and there is none")
        return self.recurrent_cache.mamba_layer_cache(layer_idx)
