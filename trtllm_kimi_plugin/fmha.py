"""Our MLA decode as one of the host's FMHA libraries, on its pages, query and scales."""

import functools
import math
import os
from typing import Any

import torch

from trtllm_kimi.attention_backend.fmha.mla_inputs import view_quantized_query
from trtllm_kimi.attention_backend.fmha.prims_ts import page_capacity_refusal
from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.interface import HostMismatchError, require_attributes, require_parameters
from trtllm_kimi.log import warn_once
from trtllm_kimi.ops.mla.decode import mla_decode
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROPE_DIM, ROW_DIM
from trtllm_kimi.ops.runtime.checks import check_tensor
from trtllm_kimi_plugin import fmha_support, hopper
from trtllm_kimi_plugin.host import TENSORRT_LLM, find

_NAME = "trtllm_kimi"
_LIBRARIES_VARIABLE = "TLLM_FMHA_LIBS"
_BACKENDS = "_torch.attention.backends"
_CALL = ("q", "k", "v", "metadata", "forward_args")


class MlaDecode:
    """Mixed in ahead of `PhasedFmha`. It replaces `forward` itself: `FmhaParams` is unstable."""

    attn: Any
    kv_factor: int
    _get_total_num_blocks: Any
    _build_pages: Any
    _warm_chains: frozenset[int] = frozenset()

    @classmethod
    def _is_available(cls, attn: Any) -> bool:
        return bool(attn.is_mla_enable)

    def _is_supported(
        self,
        q: torch.Tensor,
        k: Any,
        v: Any,
        metadata: Any,
        forward_args: Any,
        *,
        phase: Any = None,
    ) -> bool:
        if forward_args.attention_input_type.name != "generation_only":
            return False
        try:
            reason = "separate keys or values" if k is not None or v is not None else None
            reason = reason or self._refusal(q, metadata, forward_args)
        except (AttributeError, RuntimeError, TypeError, ValueError) as mismatch:
            # Instance attributes, buffers and a native signature can be checked no sooner.
            _refuse_flash_mla(metadata, str(mismatch))
            TENSORRT_LLM.leave("mla_decode", mismatch)
            return False
        if reason is not None:
            _refuse_flash_mla(metadata, reason)
            warn_once(f"trtllm_kimi: leaving MLA decode calls to TensorRT-LLM: {reason}")
        return reason is None

    def _refusal(self, q: torch.Tensor, metadata: Any, forward_args: Any) -> str | None:
        attn = self.attn
        if reason := fmha_support.refusal(attn, q, metadata, forward_args):
            return reason
        capacity = metadata.kv_cache_block_offsets.shape[-1] * metadata.tokens_per_block
        if reason := page_capacity_refusal(attn.num_heads, attn.has_fp8_kv_cache, capacity):
            return reason
        # Gather the operands as `forward` will, while declining is still possible.
        self._pages(q, metadata)
        self._query_and_scales(q, metadata, forward_args)
        return None

    def forward(self, q: torch.Tensor, k: Any, v: Any, metadata: Any, forward_args: Any) -> None:
        """Attend over the cache, which already holds the new tokens, into `forward_args.output`."""
        kv_cache, block_table, seq_lens = self._pages(q, metadata)
        query, bmm1_scale, bmm2_scale = self._query_and_scales(q, metadata, forward_args)
        chain = query.shape[1]
        if chain not in self._warm_chains and warmup.warm_mla(TENSORRT_LLM, query, kv_cache):
            self._warm_chains |= {chain}
        out = forward_args.output.view(*query.shape[:-1], LATENT_DIM)
        scales = {"bmm1_scale": bmm1_scale, "bmm2_scale": bmm2_scale}
        mla_decode(query, kv_cache, block_table, seq_lens, **scales, out=out)

    def _pages(self, q: torch.Tensor, metadata: Any) -> tuple[torch.Tensor, ...]:
        """Return this layer's pool, and the generation rows of the page table and the lengths.

        Page ids count from the layer's base, and a V2 pool's extent may pass mapped memory.
        """
        attn, first, batch = self.attn, metadata.num_contexts, metadata.num_generations
        pool, tables, _ = self._build_pages(
            metadata.host_kv_cache_pool_pointers,
            metadata.host_kv_cache_pool_mapping,
            metadata.kv_cache_block_offsets,
            attn.local_layer_idx,
            attn.num_kv_heads,
            metadata.tokens_per_block,
            attn.head_dim,
            self.kv_factor,
            self._get_total_num_blocks(metadata),
            attn.quant_mode,
            first,
            batch,
            q.dtype,
        )
        lengths = metadata.kv_lens_cuda_runtime[first : first + batch]
        pool_shape = ("pages", 1, metadata.tokens_per_block, ROW_DIM)
        dtype, int32 = FP8 if attn.has_fp8_kv_cache else q.dtype, (torch.int32,)
        check_tensor("the host's pool", pool, pool_shape, (dtype,), q.device, dense_from=1)
        check_tensor("the host's page table", tables, (batch, 2, "blocks"), int32, dense_from=2)
        check_tensor("kv_lens_cuda_runtime", lengths, (batch,), int32, q.device, dense_from=0)
        return pool[:, 0], tables[:, 0], lengths

    def _query_and_scales(
        self, q: torch.Tensor, metadata: Any, forward_args: Any
    ) -> tuple[Any, ...]:
        """Return the query as `[B, 1 + drafts, H, 576]`, then the two scales."""
        attn = self.attn
        q = q.view(metadata.num_generations, -1, attn.num_heads, ROW_DIM)
        if not attn.has_fp8_kv_cache:
            return q, 1 / (attn.q_scaling * math.sqrt(attn.qk_nope_head_dim + ROPE_DIM)), 1.0
        # The kernel reads element 0 of each on the device; BMM1's element 1 is its log2 form.
        bmm1, bmm2 = forward_args.mla_bmm1_scale, forward_args.mla_bmm2_scale
        check_tensor("mla_bmm1_scale", bmm1, (2,), (torch.float32,), q.device)
        check_tensor("mla_bmm2_scale", bmm2, (1,), (torch.float32,), q.device)
        return view_quantized_query(forward_args.quant_q_buffer, q), bmm1, bmm2


def check() -> None:
    """Raise `HostMismatchError` unless `MlaDecode` can be one of the host's libraries."""
    phased = find(f"{_BACKENDS}.fmha.phased", "PhasedFmha")
    require_attributes(phased, ("is_available", "is_supported", "forward", "_get_total_num_blocks"))
    require_parameters(phased.__init__, ("attn",))
    require_parameters(phased.is_available, ("attn",))
    require_parameters(phased.is_supported, _CALL, known=("phase",))
    require_parameters(phased.forward, _CALL)
    require_parameters(phased._get_total_num_blocks, ("meta",))
    arguments = find(f"{_BACKENDS}.interface", "AttentionForwardArgs")
    require_attributes(arguments, ("__dataclass_fields__", *fmha_support.USED_ARGUMENTS))
    find(f"{_BACKENDS}.interface", "AttentionInputType.generation_only")
    find(f"{_BACKENDS}.fmha.registry", "get_enabled_fmha_lib_classes")
    if not isinstance(find(f"{_BACKENDS}.fmha.registry", "FMHA_LIBS"), dict):
        raise HostMismatchError("FMHA_LIBS is not a dict")
    find("bindings.internal", "thop.build_trtllm_gen_kv_cache_metadata")
    mode = find("quantization.mode", "QuantMode")
    require_attributes(mode, ("has_int8_kv_cache", "has_fp4_kv_cache"))
    require_attributes(find("bindings", "DataType"), ("FP8", "BF16"))
    fmha_support.manager_classes()


def enable() -> None:
    """Make ours the first library that this process's attention layers try."""
    check()
    library = _library_class()
    libraries = find(f"{_BACKENDS}.fmha.registry", "FMHA_LIBS")
    # One registry keeps dict order among "+" entries, the other their order in the variable.
    reordered = {_NAME: library} | libraries
    libraries.clear()
    libraries.update(reordered)
    entries = _listed_libraries()
    if not any(map(_names_ours, entries)):
        is_exact_list = bool(entries) and entries[0][0] not in "+-"
        entries.insert(0, _NAME if is_exact_list else f"+{_NAME}")
        os.environ[_LIBRARIES_VARIABLE] = ",".join(entries)
    if library not in find(f"{_BACKENDS}.fmha.registry", "get_enabled_fmha_lib_classes")():
        raise HostMismatchError(f"{_LIBRARIES_VARIABLE}={','.join(entries)} does not enable ours")


def withdraw() -> None:
    """Take ours out of the variable, where an earlier model or a parent process has left it.

    Otherwise ours would serve against the settings or, not being registered, stop the host.
    """
    try:
        is_registered = _NAME in find(f"{_BACKENDS}.fmha.registry", "FMHA_LIBS")
    except HostMismatchError:
        is_registered = False
    entries = _listed_libraries()
    kept = [each for each in entries if not _names_ours(each) or (is_registered and each[0] == "-")]
    if kept != entries:
        os.environ[_LIBRARIES_VARIABLE] = ",".join(kept)


def _refuse_flash_mla(metadata: Any, reason: str) -> None:
    if getattr(metadata, "enable_flash_mla", False):
        hopper.refuse_flash_mla(metadata.kv_cache_manager, reason)


def _listed_libraries() -> list[str]:
    entries = os.environ.get(_LIBRARIES_VARIABLE, "").split(",")
    return [entry.strip() for entry in entries if entry.strip()]


def _names_ours(entry: str) -> bool:
    return entry.lstrip("+- ") == _NAME


@functools.cache
def _library_class() -> type:
    phased = find(f"{_BACKENDS}.fmha.phased", "PhasedFmha")
    build_pages = find("bindings.internal", "thop.build_trtllm_gen_kv_cache_metadata")
    members: dict[str, object] = {"_build_pages": staticmethod(build_pages)}
    if not hasattr(phased, "_is_supported"):  # Older hosts have libraries override these instead.
        members |= {name: vars(MlaDecode)[f"_{name}"] for name in ("is_available", "is_supported")}
    return type(phased)("KimiMlaFmha", (MlaDecode, phased), members)
