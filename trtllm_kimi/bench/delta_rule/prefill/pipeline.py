"""Prompts through a KDA layer's core: convolution, recurrence and gated norm."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from trtllm_kimi.bench import peers
from trtllm_kimi.bench.comparison import Call, Case, Contender
from trtllm_kimi.bench.delta_rule.prefill import contenders
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.prefill.contenders import fla_keywords, our_keywords, our_rows
from trtllm_kimi.bench.delta_rule.prefill.problem import KdaProblem, Shape
from trtllm_kimi.ops.delta_rule.conv import causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.delta_rule.norm import reference as norm_reference
from trtllm_kimi.ops.delta_rule.prefill import kda_prefill
from trtllm_kimi.ops.delta_rule.stages import pack_channels, with_channels
from trtllm_kimi.ops.runtime.tiers import Tier

_TAPS = 4
_EPSILON = 1e-5


class Pipeline(NamedTuple):
    """A KDA problem whose q, k and v are yet to be convolved, from windows of zeros."""

    kda: KdaProblem
    conv_weight: torch.Tensor  # [3, H * K, taps]
    output_gate: torch.Tensor  # [T, H, V]
    norm_weight: torch.Tensor  # [V]


def pipeline_case(shape: Shape) -> Case:
    """Return a case whose results are the normed output and the final states."""
    output_gate_bytes = sum(shape.lengths) * shape.heads * shape.head_size * 2
    make = functools.partial(_make_pipeline, shape)
    return Case(str(shape), make, _exact_results, shape.bytes_moved + output_gate_bytes)


def _make_pipeline(shape: Shape, device: torch.device) -> Pipeline:
    kda = kda_problem.make_problem(shape, kda_problem.SLOW, device)
    generator = torch.Generator(device).manual_seed(1)
    randn = functools.partial(torch.randn, generator=generator, device=device)
    conv_weight = 0.5 * randn(3, shape.heads * shape.head_size, _TAPS)
    output_gate = randn(kda.inputs.v.shape, dtype=kda.inputs.v.dtype)
    return Pipeline(kda, conv_weight, output_gate, 1 + 0.1 * randn(shape.head_size))


def _exact_results(pipeline: Pipeline) -> tuple[torch.Tensor, torch.Tensor]:
    """Exact but for the convolution's result, which every contender rounds to bf16."""
    kda = pipeline.kda
    q, k, v = (
        torch.cat([_convolve(sequence, weight) for sequence in x.split(kda.lengths)])
        for x, weight in zip(kda.inputs[:3], pipeline.conv_weight, strict=True)
    )
    out, states = kda_problem.exact_results(kda._replace(inputs=kda.inputs._replace(q=q, k=k, v=v)))
    gate, weight = pipeline.output_gate, pipeline.norm_weight
    return norm_reference.gated_rms_norm(out, gate, weight, _EPSILON, "sigmoid"), states


def _convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    padded = F.pad(x.flatten(1), (0, 0, _TAPS - 1, 0))
    taps = (padded[tap : tap + len(x)] * weight[:, tap] for tap in range(_TAPS))
    return F.silu(functools.reduce(torch.Tensor.add_, taps)).to(x.dtype).view_as(x)


def ours(pipeline: Pipeline) -> Call:
    """One call, on q, k and v packed side by side as one projection leaves them."""
    kda, (packed, conv) = pipeline.kda, _packed(pipeline)
    norm = {"output_gate": pipeline.output_gate, "norm_weight": pipeline.norm_weight}
    inputs = with_channels(kda.inputs, packed)
    return contenders.ours(kda._replace(inputs=inputs), **conv, **norm, norm_eps=_EPSILON)


def _three_ops(pipeline: Pipeline) -> Call:
    kda, (packed, conv) = pipeline.kda, _packed(pipeline)
    rows, keywords = our_rows(kda), our_keywords(kda)

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        qkv = causal_conv_prefill(packed, conv["conv_weight"], conv_pool=conv["conv_pool"], **rows)
        out = kda_prefill(*with_channels(kda.inputs, qkv)[:5], **keywords)
        gated_rms_norm(out, pipeline.output_gate, pipeline.norm_weight, eps=_EPSILON, out=out)
        return out, kda.states

    return call


def _packed(pipeline: Pipeline) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    packed, weight = pack_channels(pipeline.kda.inputs), pipeline.conv_weight.flatten(0, 1)
    windows = packed.new_zeros(len(pipeline.kda.lengths), len(weight), _TAPS - 1)
    return packed, {"conv_weight": weight, "conv_pool": windows}


def _fla(pipeline: Pipeline) -> Call:
    """On three contiguous projections, as FLA's own layer does it."""
    chunk_kda, keywords = peers.fla("ops.kda").chunk_kda, fla_keywords(pipeline.kda)
    norm = peers.fla("modules.norm.fused_norm_gate").rms_norm_gated
    q, k, v, g, beta = (tensor[None] for tensor in pipeline.kda.inputs[:5])
    convolve = functools.partial(
        peers.fla("modules.causal_conv1d").causal_conv1d,
        initial_state=q.new_zeros(len(pipeline.kda.lengths), *pipeline.conv_weight.shape[1:]),
        output_final_state=True,
        activation="silu",
        cu_seqlens=keywords["cu_seqlens"],
    )

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        pairs = zip((q, k, v), pipeline.conv_weight, strict=True)
        convolved = (convolve(x.flatten(2), weight)[0].view_as(x) for x, weight in pairs)
        out, states = chunk_kda(*convolved, g, beta, **keywords)
        gate = pipeline.output_gate[None]
        return norm(out, gate, pipeline.norm_weight, None, "sigmoid", eps=_EPSILON), states

    return call


THREE_OPS = Contender("hopper, three ops", _three_ops, Tier.HOPPER)
FLA = Contender("FLA", _fla)
BARE_FLASH_KDA = Contender(
    "bare FlashKDA", lambda pipeline: contenders.FLASH_KDA.prepare(pipeline.kda), is_yardstick=True
)
