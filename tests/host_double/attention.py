"""The host's attention layer, FMHA interface, registry and manager, for MLA generation."""

import abc
import enum
import math
import os
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from tests.host_double.cache import FP8, ROW, QuantMode

QUERY_SCALE, CACHE_SCALE = 0.5, 0.25  # Dequantization scales: value = stored * scale.


class AttentionInputType(enum.IntEnum):
    mixed = 0
    context_only = 1
    generation_only = 2


class FmhaPhase(str, enum.Enum):
    CONTEXT = "context"
    GENERATION = "generation"


class AttentionMask(str, enum.Enum):
    CAUSAL = "causal"
    FULL = "full"
    CUSTOM = "custom"


@dataclass
class SparseRuntimeParams:
    sparse_kv_indices: Any = None
    sparse_attn_indices_block_size: int = 0


@dataclass(kw_only=True, slots=True)
class AttentionForwardArgs:
    output: Any = None
    output_sf: Any = None
    out_scale: Any = None
    kv_scale_orig_quant: Any = None
    kv_scale_quant_orig: Any = None
    attention_mask: AttentionMask = AttentionMask.CAUSAL
    attention_input_type: AttentionInputType = AttentionInputType.mixed
    attention_window_size: int | None = None
    attention_mask_data: Any = None
    attention_sinks: Any = None
    relative_attention_bias: Any = None
    latent_cache: Any = None
    q_pe: Any = None
    softmax_stats_tensor: Any = None
    mla_bmm1_scale: Any = None
    mla_bmm2_scale: Any = None
    quant_q_buffer: Any = None
    enable_dsv4_epilogue_fusion: bool = False
    sage_attn_num_elts_per_blk_q: int = 0
    is_fused_qkv: bool = False
    sparse_runtime_params: SparseRuntimeParams = field(default_factory=SparseRuntimeParams)


@dataclass(kw_only=True)
class TrtllmAttentionMetadata:
    kv_cache_manager: Any
    max_num_requests: int
    max_seq_len: int
    tokens_per_block: int
    kv_cache_block_offsets: Any
    host_kv_cache_pool_pointers: Any
    host_kv_cache_pool_mapping: Any
    kv_lens_cuda_runtime: Any
    mamba_metadata: Any
    seq_lens: Any = None
    seq_lens_cuda: Any = None
    kv_cache_params: Any = None
    num_contexts: int = 0
    num_generations: int = 0
    num_ctx_tokens: int = 0
    kv_layout: str = "HND"
    beam_width: int = 1
    is_cross: bool = False
    is_spec_decoding_enabled: bool = False
    use_spec_decoding: bool = False
    is_spec_dec_tree: bool = False
    is_spec_dec_dynamic_tree: bool = False
    is_ragged_verify: bool = False  # This and the next: 00458fc2.
    enable_flash_mla: bool = True
    helix_position_offsets: Any = None
    num_sparse_topk: int = 0


class _PublicHooks(abc.ABC):
    def __init__(self, attn):
        self._attn = weakref.ref(attn)
        self.kv_factor = 1

    @property
    def attn(self):
        return self._attn()

    @classmethod
    def is_available(cls, attn):
        return True

    def is_supported(self, q, k, v, metadata, forward_args, *, phase=None):
        return True

    def _get_total_num_blocks(self, meta):
        return meta.kv_cache_manager.extent(self.attn.local_layer_idx)

    @abc.abstractmethod
    def forward(self, q, k, v, metadata, forward_args): ...


class _PrivateHooks(_PublicHooks):
    @classmethod
    def is_available(cls, attn):
        return cls._is_available(attn)

    @classmethod
    def _is_available(cls, attn):
        return True

    def is_supported(self, q, k, v, metadata, forward_args, *, phase=None):
        return self._is_supported(q, k, v, metadata, forward_args, phase=phase)

    def _is_supported(self, q, k, v, metadata, forward_args, *, phase=None):
        return True


def attend(attn, queries, metadata, row):
    """Attend in fp32 with a request's newest tokens, `[n, H, 576]`, each up to its own position.

    For drafts too: `attentionOp.cpp` makes FlashMLA causal above one token [#57623691929], and
    `mlaKernels.cu` puts token j at the length - n + j [#60254515181].
    """
    length, ids = (
        int(metadata.kv_lens_cuda_runtime[row]),
        metadata.kv_cache_block_offsets[0, row, 0],
    )
    rows = metadata.kv_cache_manager.rows(attn.layer_idx, ids[ids >= 0])[:length].float()
    rows *= CACHE_SCALE if attn.has_fp8_kv_cache else 1
    scores = queries.float() @ rows.t() / (attn.q_scaling * math.sqrt(192))
    positions = torch.arange(length, device=rows.device)
    future = positions > positions[length - len(queries) :, None, None]
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ rows[:, :512]).flatten(1)


class FallbackFmha(_PublicHooks):
    """Attends over dequantized values, without the scale buffers."""

    def forward(self, q, k, v, metadata, forward_args):
        attn, batch = self.attn, metadata.num_generations
        if attn.has_fp8_kv_cache:
            q = forward_args.quant_q_buffer[: q.numel()].view(FP8).float() * QUERY_SCALE
        outputs = forward_args.output.unflatten(0, (batch, -1))
        for i, queries in enumerate(q.view(batch, -1, attn.num_heads, ROW)):
            outputs[i] = attend(attn, queries, metadata, metadata.num_contexts + i)


class _Registry:
    def __init__(self, plus_prepends):
        self.libraries, self.plus_prepends = {"fallback": FallbackFmha}, plus_prepends

    def enabled(self):
        entries = [entry for entry in os.environ.get("TLLM_FMHA_LIBS", "").split(",") if entry]
        signed = [entry for entry in entries if entry[0] in "+-"]
        if signed not in ([], entries) or {e.lstrip("+-") for e in entries} - set(self.libraries):
            raise ValueError(f"bad TLLM_FMHA_LIBS: {entries}")
        names = entries
        if signed or not entries:
            names = [entry[1:] for entry in signed if entry[0] == "+"] + ["fallback"]
            names = [name for name in dict.fromkeys(names) if f"-{name}" not in signed]
            if not self.plus_prepends:
                names = [name for name in self.libraries if name in names]
        return [self.libraries[name] for name in names]


class _Attention:
    """Takes the absorbed queries of the generation rows, whose latent rows are in the cache."""

    registry: _Registry

    def __init__(self, layer_idx, config):
        self.layer_idx, self.local_layer_idx, self.num_heads = layer_idx, None, config.mla_heads
        fp8 = config.fp8
        self.is_mla_enable, self.num_kv_heads, self.head_dim = True, 1, ROW
        self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim = 512, 128, 64
        self.q_scaling, self.position_embedding_type = config.q_scaling, 2
        self.sparse_params, self.skip_correction_threshold = None, 0.0
        self.has_fp8_kv_cache, self.quant_mode = fp8, int(QuantMode.FP8_KV_CACHE) if fp8 else 0
        self.update_quant_config(None)

    def update_quant_config(self, new_quant_config):
        self.fmha_libs = [cls(self) for cls in self.registry.enabled() if cls.is_available(self)]

    def preprocess(self, q, metadata):
        """Return the query and the forward arguments, as the host's MLA module leaves them."""
        self.local_layer_idx = self.layer_idx
        arguments = AttentionForwardArgs(
            output=q.new_full((len(q), self.num_heads * 512), torch.nan),
            attention_input_type=AttentionInputType.generation_only,
            attention_window_size=metadata.max_seq_len,
            latent_cache=q[:, :ROW],
        )
        if not self.has_fp8_kv_cache:
            return q, arguments
        # The buffer is oversized, and the bf16 query is poisoned: only the buffer may be read.
        arguments.quant_q_buffer = q.new_full((q.numel() + 100,), 0x7F, dtype=torch.uint8)
        arguments.quant_q_buffer[: q.numel()] = (
            (q / QUERY_SCALE).to(FP8).view(torch.uint8).flatten()
        )
        scale = QUERY_SCALE * CACHE_SCALE / (self.q_scaling * math.sqrt(192))
        arguments.mla_bmm1_scale = q.new_full((2,), scale, dtype=torch.float32)
        arguments.mla_bmm1_scale[1:] *= math.log2(math.e)
        arguments.mla_bmm2_scale = q.new_full((1,), CACHE_SCALE, dtype=torch.float32)
        return torch.full_like(q, torch.nan), arguments

    def select(self, q, metadata, arguments):
        call = (q, None, None, metadata, arguments)
        return next(
            lib for lib in self.fmha_libs if lib.is_supported(*call, phase=FmhaPhase.GENERATION)
        )

    def forward(self, q, metadata):
        q, arguments = self.preprocess(q, metadata)
        self.last_library = self.select(q, metadata, arguments)
        self.last_library.forward(q, None, None, metadata, arguments)
        return arguments.output


def symbols(revision):
    registry, home = _Registry(revision.plus_prepends), revision.backends
    base = _PrivateHooks if revision.has_private_hooks else _PublicHooks
    return {
        f"{home}.interface": {
            "AttentionForwardArgs": AttentionForwardArgs,
            "AttentionInputType": AttentionInputType,
        },
        f"{home}.trtllm": {
            "TrtllmAttention": type("TrtllmAttention", (_Attention,), {"registry": registry}),
            "TrtllmAttentionMetadata": TrtllmAttentionMetadata,
        },
        f"{home}.fmha.interface": {"Fmha": base, "FmhaPhase": FmhaPhase},
        f"{home}.fmha.phased": {"PhasedFmha": type(base)("PhasedFmha", (base,), {})},
        f"{home}.fmha.registry": {
            "FMHA_LIBS": registry.libraries,
            "get_enabled_fmha_lib_classes": registry.enabled,
        },
    }
