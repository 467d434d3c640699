"""The choice of an attention library for each kind of call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from trtllm_kimi.attention_backend.fmha.fallback import FallbackFmha
from trtllm_kimi.attention_backend.fmha.interface import (
    AttentionForwardArgs,
    AttentionInputType,
    AttentionLayer,
    Fmha,
)
from trtllm_kimi.attention_backend.fmha.prims_ts import PrimsTSFmha
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.log import warn_once


class _SelectionKey(NamedTuple):
    """All that a refusal may depend on. No live length is here: a graph replays with any."""

    input_type: AttentionInputType
    generation_seq_len_q: int
    has_kv: bool
    has_custom_mask: bool
    has_output_scale: bool
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # Query, cache, output.
    page_table: tuple[int, int]  # Pages a request, rows a page.


class FmhaManager:
    """Gives each call of one layer to the first library that takes it.

    Args:
        attn: The layer.
        libraries: Classes in order of priority.
    """

    def __init__(
        self, attn: AttentionLayer, libraries: Sequence[type[Fmha]] = (PrimsTSFmha, FallbackFmha)
    ) -> None:
        self.attn = attn
        self.fmha_libs = [library(attn) for library in libraries]
        self._selected: dict[_SelectionKey, Fmha] = {}

    @property
    def selections(self) -> set[tuple[str, str]]:
        """The input types seen so far, each with the name of a library that took it."""
        return {(key.input_type.name, type(lib).__name__) for key, lib in self._selected.items()}

    def select(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> Fmha:
        """Return the library for a call.

        Raises:
            ValueError: Every library declines. The message has each one's reason.
        """
        key = self._key(q, k is not None or v is not None, metadata, forward_args)
        if key in self._selected:
            return self._selected[key]
        reasons: dict[Fmha, str] = {}
        for library in self.fmha_libs:
            reason = library.refusal(q, k, v, metadata, forward_args)
            if reason is None:
                _log_fallback(library, reasons, key.input_type)
                self._selected[key] = library
                return library
            reasons[library] = reason
        listed = "; ".join(f"{type(lib).__name__}: {reason}" for lib, reason in reasons.items())
        raise ValueError(f"no attention library takes layer {self.attn.layer_idx}'s call. {listed}")

    def _key(
        self, q: torch.Tensor, has_kv: bool, metadata: AttentionMetadata, args: AttentionForwardArgs
    ) -> _SelectionKey:
        kv_cache = metadata.kv_cache_manager.get_buffers(self.attn.layer_idx)
        return _SelectionKey(
            args.attention_input_type,
            metadata.generation_seq_len_q,
            has_kv,
            metadata.is_spec_dec_tree or args.attention_mask_data is not None,
            args.out_scale is not None or args.output_sf is not None,
            (q.dtype, kv_cache.dtype, args.output.dtype),
            (metadata.kv_cache_block_offsets.shape[-1], kv_cache.shape[1]),
        )


def _log_fallback(chosen: Fmha, reasons: dict[Fmha, str], input_type: AttentionInputType) -> None:
    for library, reason in reasons.items():
        if input_type in library.input_types:
            warn_once(
                f"attention: falling back from {type(library).__name__} "
                f"to {type(chosen).__name__}: {reason}"
            )
