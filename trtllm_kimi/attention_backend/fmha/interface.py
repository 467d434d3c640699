"""What an attention library is asked, under TensorRT-LLM's names."""

import abc
import enum
from dataclasses import dataclass

import torch

from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.ops.mla.latent import LATENT_DIM, ROPE_DIM


class AttentionInputType(enum.Enum):
    """The rows of the batch that a call covers. MLA never mixes the two in one call."""

    context_only = "context_only"
    generation_only = "generation_only"


@dataclass(frozen=True)
class AttentionLayer:
    """The facts about a layer that stay the same from call to call.

    Attributes:
        layer_idx: Selects the layer's pool.
        num_heads: This rank's query heads.
        qk_nope_head_dim: K. A cache row has `kv_lora_rank` (L) and `qk_rope_head_dim` (R) columns.
        kv_cache_scale: The dequantization scale of an E4M3 cache, and of the quantized query.
        sparse_params: Anything but None asks for sparse attention.
    """

    layer_idx: int
    num_heads: int
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = ROPE_DIM
    kv_lora_rank: int = LATENT_DIM
    q_scaling: float = 1.0
    kv_cache_scale: float = 1.0
    is_mla_enable: bool = True
    sparse_params: object | None = None

    @property
    def softmax_scale(self) -> float:
        """Set by the expanded head size, in the absorbed form too."""
        return 1 / (self.q_scaling * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** 0.5)


@dataclass
class AttentionForwardArgs:
    """One call's buffers. The new rows are already in the cache.

    Attributes:
        output: Contiguous: `[T, H * V]` for contexts, `[T, H * L]` for generations.
        attention_input_type: Which rows `q` and `output` hold.
        kv_b_proj: Contexts only: `[H, K + V, L]`, which expands a row to keys and values.
        quant_q_buffer: Generations on an E4M3 cache only: contiguous uint8 or E4M3, starting with
            the quantized query. It may be longer.
        mla_bmm1_scale: Likewise: fp32 `[2]`. The first is the softmax scale times the query's and
            cache's dequantization scales; the second is that times log2(e).
        mla_bmm2_scale: Likewise: fp32 `[1]`, the cache's dequantization scale.
        out_scale: Asks for quantized output, as `output_sf` does.
        attention_mask_data: Asks for a mask other than the causal one.
    """

    output: torch.Tensor
    attention_input_type: AttentionInputType
    kv_b_proj: torch.Tensor | None = None
    quant_q_buffer: torch.Tensor | None = None
    mla_bmm1_scale: torch.Tensor | None = None
    mla_bmm2_scale: torch.Tensor | None = None
    out_scale: torch.Tensor | None = None
    output_sf: torch.Tensor | None = None
    attention_mask_data: torch.Tensor | None = None


class Fmha(abc.ABC):
    """An attention library, bound to one layer.

    `q` is contiguous: `[T, H * (K + R)]` for contexts and absorbed, `[T, H * (L + R)]`, for
    generations. `k` and `v` are None for MLA, whose keys and values come from the cache.
    """

    # The calls that the library is meant for. Declining one of these is worth a log line.
    input_types = frozenset(AttentionInputType)

    def __init__(self, attn: AttentionLayer) -> None:
        self.attn = attn

    @abc.abstractmethod
    def refusal(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> str | None:
        """Say why the library declines the call, or return None if it takes it.

        The answer is cached, so it may depend only on what the manager's selection key holds.
        """

    @abc.abstractmethod
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> None:
        """Write `forward_args.output`. Errors here are final: no other library is tried."""

    def is_supported(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> bool:
        """Tell whether the library takes the call."""
        return self.refusal(q, k, v, metadata, forward_args) is None


def require_eager(device: torch.device, what: str) -> None:
    """Refuse to do first-call set-up, which copies to or from the host, under graph capture."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} was captured in a CUDA graph without warm-up: "
            "run one eager decode step with this metadata first"
        )
