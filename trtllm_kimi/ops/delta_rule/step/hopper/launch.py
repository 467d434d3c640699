"""Chooses a variant of kernel.cu and launches it. layout.cuh defines the terms used here."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.conv.op import kernel_refusal as conv_refusal
from trtllm_kimi.ops.delta_rule.step.call import Drafts, StepCall
from trtllm_kimi.ops.delta_rule.step.tuning import HOPPER_BLOCK, HOPPER_PARTS, Block
from trtllm_kimi.ops.runtime.cuda import (
    BOOL,
    F32,
    I32,
    I64,
    POINTER,
    SM90,
    Kernel,
    Launch,
    Source,
    Struct,
)
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_ROWS = Struct({"base": POINTER, "pitch": I64})
_LIST = Struct({"base": POINTER, "pitch": I32, "wide": BOOL})
_STEP = Struct(
    {
        "q k v out windows conv_inputs g beta output_gate records states": _ROWS,
        "slots accepted record_rows bounds": _LIST,
        "A_log dt_bias norm_weight taps": POINTER,
        "num_slots num_records channel_pitch age_pitch": I32,
        "lower_bound scale norm_eps": F32,
        "tokens count key_heads group parts_log2 ahead": I32,
        "clustered keys_apart bounded gate_per_head silu_gate l2_norm beta_sigmoid": BOOL,
    }
)
_FUNCTIONS = {"kda_step": _STEP, "kda_step_keys": _STEP}
_SOURCE = Source(Path(__file__).with_name("kernel.cu"), SM90, _FUNCTIONS)
_SIZE = 128
_LARGEST_CLUSTER = 8
_LARGEST_BATCH = 2**16 - 1
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # by code


class Variant(NamedTuple):
    """What a build of the kernel is specialised on, and the value heads to a key head."""

    conv: bool
    norm: bool
    capacity: int
    replay: bool
    bf16_pool: bool
    types: tuple[tuple[str, int], ...]
    block: Block
    group: int

    @property
    def sharers(self) -> int:
        """The heads that read a window which the step shifts."""
        return self.group if self.conv and (self.replay or not self.capacity) else 1

    @property
    def keys_apart(self) -> bool:
        return self.sharers > _LARGEST_CLUSTER

    def cluster(self, parts: int) -> int:
        """Return the blocks that must meet, with heads in that many parts."""
        if not (self.norm or self.replay or (self.conv and not self.capacity)):
            return 1
        return parts if self.keys_apart else parts * self.sharers


class Kernels(NamedTuple):
    """The functions of one build."""

    steps: tuple[Kernel, ...]  # for heads in 1, 2 and 4 parts, or as many of those as it allows
    keys: tuple[Kernel, ...]  # the one that follows, if any


@functools.cache
def kernels(variant: Variant) -> Kernels:
    """Set up the kernels of a variant."""
    tokens, (thread_rows, blocks, ahead) = max(variant.capacity, 1), variant.block
    records = tokens if variant.replay else 1
    shared_bytes = (6 * tokens + 3 * records) * _SIZE * 4 + 48 * tokens + 16
    defines = {
        "CONV": variant.conv,
        "NORM": variant.norm,
        "CAPACITY": variant.capacity,
        "REPLAY": variant.replay,
        "BF16_POOL": variant.bf16_pool,
        "SHARED_BYTES": shared_bytes,
        "THREAD_ROWS": thread_rows,
        "BLOCKS": blocks,
        "AHEAD": ahead,
        **dict(variant.types),
    }
    clusters = [variant.cluster(parts) for parts in (1, 2, 4) if parts * 16 * thread_rows <= _SIZE]
    steps = tuple(
        Kernel(_SOURCE, "kda_step", _SIZE, shared_bytes, defines, cluster, overlap=True)
        for cluster in clusters
        if cluster <= _LARGEST_CLUSTER
    )
    keys = Kernel(_SOURCE, "kda_step_keys", _SIZE, 0, defines, overlap=True)
    return Kernels(steps, (keys,) if variant.keys_apart else ())


def refusal(call: StepCall, drafts: Drafts | None = None) -> str | None:
    """Say why this kernel cannot take the call, or return None."""
    pool = call.state_pool
    if pool.shape[2:] != (_SIZE, _SIZE):
        return f"it needs heads of size {_SIZE}"
    if call.out.dtype != torch.bfloat16 or pool.dtype == torch.float64:
        return "it needs bf16 activations, and a float32 or bf16 pool"
    if call.conv_pool is not None and (reason := conv_refusal(call.conv_pool)):
        return reason
    if call.state_indices.shape[0] > _LARGEST_BATCH:
        return f"it takes at most {_LARGEST_BATCH} requests"
    pools = [pool] if drafts is None else [pool, drafts.records.steps]
    taps = call.conv_weight
    if any((x.data_ptr() | x.stride(0) * x.itemsize) % 16 for x in pools) or (
        taps is not None and taps.data_ptr() % 16
    ):
        return "it needs the states, records and conv weight to be 16-byte aligned"
    # Every choice is loaded now, so that no later batch size stalls.
    steps, keys = kernels(variant_of(call, drafts))
    return next(filter(None, (kernel.refusal(pool.device) for kernel in steps + keys)), None)


def launches(call: StepCall, drafts: Drafts | None = None) -> list[Launch]:
    """Describe the step's launch, and that which stores a large group's keys."""
    batch, device = call.state_indices.shape[0], call.out.device
    if batch == 0:
        return []
    variant, key_heads = variant_of(call, drafts), call.inputs.q.shape[1]
    steps, keys = kernels(variant)
    parts = HOPPER_PARTS.choose(
        verify=drafts is not None,
        bf16_pool=variant.bf16_pool,
        heads=batch * call.out.shape[1],
        blocks=variant.block.blocks,
        multiprocessors=multiprocessor_count(device),
    )
    parts_log2 = min(parts.bit_length(), len(steps)) - 1
    step = steps[parts_log2]
    fields = _token_fields(call) | _pool_fields(call) | _draft_fields(drafts)
    fields |= dict(key_heads=key_heads, group=variant.group, parts_log2=parts_log2)
    fields |= dict(clustered=step.cluster > 1, keys_apart=variant.keys_apart)
    resident = variant.block.blocks * multiprocessor_count(device)
    fields["ahead"] = -(-resident // (call.out.shape[1] << parts_log2))
    return [
        step.bind(device, (variant.group << parts_log2, key_heads, batch), **fields),
        *(kernel.bind(device, (1, key_heads, batch), **fields) for kernel in keys),
    ]


def variant_of(call: StepCall, drafts: Drafts | None = None) -> Variant:
    """Return the build that takes a call."""
    inputs, capacity = call.inputs, 0 if drafts is None else drafts.records.capacity
    replay = drafts is not None and drafts.num_accepted is not None
    typed = {
        "G_TYPE": inputs.g,
        "BETA_TYPE": inputs.beta,
        "OUTPUT_GATE_TYPE": call.output_gate,
        "A_LOG_TYPE": inputs.A_log,
        "DT_BIAS_TYPE": inputs.dt_bias,
        "CONV_WEIGHT_TYPE": call.conv_weight,
        "NORM_WEIGHT_TYPE": call.norm_weight,
    }
    codes = (_FLOATS.index(torch.float32 if x is None else x.dtype) for x in typed.values())
    return Variant(
        call.conv_pool is not None,
        call.output_gate is not None,
        capacity,
        replay,
        call.state_pool.dtype == torch.bfloat16,
        tuple(zip(typed, codes, strict=True)),
        HOPPER_BLOCK.choose(capacity=capacity, replay=replay),
        call.out.shape[1] // inputs.q.shape[1],
    )


def _token_fields(call: StepCall) -> dict[str, object]:
    inputs = call.inputs
    return dict(
        **{name: _rows(getattr(inputs, name)) for name in ("q", "k", "v", "g", "beta")},
        out=_rows(call.out),
        output_gate=_rows(call.output_gate),
        tokens=call.out.shape[0],
        A_log=inputs.A_log,
        dt_bias=inputs.dt_bias,
        norm_weight=call.norm_weight,
        taps=call.conv_weight,
        lower_bound=inputs.lower_bound or 0.0,
        scale=inputs.scale,
        norm_eps=call.norm_eps,
        bounded=inputs.lower_bound is not None,
        gate_per_head=inputs.g.dim() == 2,
        silu_gate=call.gate_activation == "silu",
        l2_norm=inputs.use_qk_l2norm,
        beta_sigmoid=inputs.use_beta_sigmoid,
    )


def _pool_fields(call: StepCall) -> dict[str, object]:
    _, channel_pitch, age_pitch = (0, 0, 0) if call.conv_pool is None else call.conv_pool.stride()
    return dict(
        states=dict(base=call.state_pool, pitch=call.state_pool.stride(0) // 4),
        windows=_rows(call.conv_pool),
        channel_pitch=channel_pitch,
        age_pitch=age_pitch,
        slots=_list(call.state_indices),
        num_slots=call.state_pool.shape[0],
    )


def _draft_fields(drafts: Drafts | None) -> dict[str, object]:
    (steps, conv_inputs), rows, accepted, bounds, count = drafts or ((None, None), *[None] * 3, 1)
    return dict(
        records=_rows(steps),
        conv_inputs=_rows(conv_inputs),
        num_records=0 if steps is None else steps.shape[0],
        record_rows=_list(rows),
        accepted=_list(accepted),
        bounds=_list(bounds),
        count=count,
    )


def _rows(tensor: torch.Tensor | None) -> dict[str, object]:
    return dict(base=tensor, pitch=0 if tensor is None else tensor.stride(0))


def _list(tensor: torch.Tensor | None) -> dict[str, object]:
    width, stride = (0, 0) if tensor is None else (tensor.itemsize, tensor.stride(0))
    return dict(base=tensor, pitch=stride * width // 4, wide=width == 8)
