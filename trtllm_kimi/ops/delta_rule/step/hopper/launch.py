"""Launches a variant of decode.cu or verify.cu. layout.cuh defines the terms used here."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.step.call import Drafts, StepCall
from trtllm_kimi.ops.delta_rule.step.hopper.pools import (
    LIST,
    ROWS,
    SIZE,
    as_list,
    as_rows,
    pool_fields,
    pool_refusal,
    record_fields,
)
from trtllm_kimi.ops.delta_rule.step.tuning import HOPPER_BLOCKS, HOPPER_PARTS
from trtllm_kimi.ops.runtime.cuda import (
    BOOL,
    F32,
    I32,
    POINTER,
    SM90,
    Kernel,
    Launch,
    Source,
    Struct,
)
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_STEP = Struct(
    {
        "slots": LIST,
        "key_heads group parts_log2 num_slots": I32,
        "lower_bound scale": F32,
        "bounded gate_per_head l2_norm beta_sigmoid silu_gate clustered keys_apart": BOOL,
        "A_log dt_bias": POINTER,
        "q k v out g beta states windows output_gate": ROWS,
        "taps norm_weight": POINTER,
        "channel_pitch age_pitch": I32,
        "norm_eps": F32,
        "num_records tokens count": I32,
        "bounds accepted record_rows": LIST,
        "records conv_inputs": ROWS,
    }
)
_SOURCES = {
    name: Source(
        Path(__file__).with_name(f"{name}.cu"),
        SM90,
        {f"kda_{name}": _STEP, "kda_store_keys": _STEP},
    )
    for name in ("decode", "verify")
}
_LARGEST_CLUSTER = 8
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # by code


class Variant(NamedTuple):
    """What a build of the kernel is specialised on, and the value heads to a key head."""

    conv: bool
    norm: bool
    capacity: int
    replay: bool
    bf16_pool: bool
    types: tuple[tuple[str, int], ...]
    blocks: int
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
    name, splits, shared_bytes = "decode", [1, 2, 4], 6 * SIZE * 4 + 48
    if variant.capacity:
        tokens, records = -(-variant.capacity // 4) * 4, variant.capacity if variant.replay else 1
        floats = tokens * (7 * SIZE + 34 + 2 * tokens) + records * 3 * SIZE
        name, splits, shared_bytes = "verify", [1, 2], 4 * floats + 16
    defines = {
        "CONV": variant.conv,
        "NORM": variant.norm,
        "CAPACITY": variant.capacity,
        "REPLAY": variant.replay,
        "BF16_POOL": variant.bf16_pool,
        "SHARED_BYTES": shared_bytes,
        "BLOCKS": variant.blocks,
        **dict(variant.types),
    }
    steps = tuple(
        Kernel(_SOURCES[name], f"kda_{name}", SIZE, shared_bytes, defines, cluster, overlap=True)
        for cluster in map(variant.cluster, splits)
        if cluster <= _LARGEST_CLUSTER
    )
    keys = Kernel(_SOURCES[name], "kda_store_keys", SIZE, 0, defines, overlap=True)
    return Kernels(steps, (keys,) if variant.keys_apart else ())


def refusal(call: StepCall, drafts: Drafts | None = None) -> str | None:
    """Say why this kernel cannot take the call, or return None."""
    pool = call.state_pool
    records = None if drafts is None else drafts.records
    if reason := pool_refusal(pool, call.conv_pool, records, call.state_indices):
        return reason
    if call.out.dtype != torch.bfloat16:
        return "it needs bf16 activations"
    if call.conv_weight is not None and call.conv_weight.data_ptr() % 16:
        return "it needs the conv weight to be 16-byte aligned"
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
        blocks=variant.blocks,
        multiprocessors=multiprocessor_count(device),
    )
    parts_log2 = min(parts.bit_length(), len(steps)) - 1
    step = steps[parts_log2]
    fields = _token_fields(call) | _draft_fields(drafts)
    fields |= pool_fields(call.state_pool, call.conv_pool, call.state_indices)
    fields |= dict(key_heads=key_heads, group=variant.group, parts_log2=parts_log2)
    fields |= dict(clustered=step.cluster > 1, keys_apart=variant.keys_apart)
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
        HOPPER_BLOCKS.choose(capacity=capacity, replay=replay),
        call.out.shape[1] // inputs.q.shape[1],
    )


def _token_fields(call: StepCall) -> dict[str, object]:
    inputs = call.inputs
    return dict(
        **{name: as_rows(getattr(inputs, name)) for name in ("q", "k", "v", "g", "beta")},
        out=as_rows(call.out),
        output_gate=as_rows(call.output_gate),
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


def _draft_fields(drafts: Drafts | None) -> dict[str, object]:
    records, rows, accepted, bounds, count = drafts or (None, None, None, None, 1)
    return record_fields(records, rows, accepted) | dict(bounds=as_list(bounds), count=count)
