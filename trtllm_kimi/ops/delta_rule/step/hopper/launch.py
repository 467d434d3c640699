"""Chooses a variant of kernel.cu and launches it. layout.cuh defines the terms used here."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.step.call import StepCall
from trtllm_kimi.ops.delta_rule.step.tuning import HOPPER_PARTS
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
_STEP = Struct(
    {
        "q k v g beta out output_gate windows conv_inputs records states": _ROWS,
        "A_log dt_bias norm_weight taps slots accepted": POINTER,
        "num_slots": I64,
        "lower_bound scale norm_eps": F32,
        "heads count group_log2 parts_log2": I32,
        "bounded gate_per_head silu_gate wide_slots wide_accepted": BOOL,
    }
)
_SOURCE = Source(Path(__file__).with_name("kernel.cu"), SM90, {"kda_step": _STEP})
_SIZE = 128
_GROUPS = (1, 2, 4, 8)
_LARGEST_CLUSTER = 8
_LARGEST_BATCH = 2**16 - 1
_BF16, _FP32 = torch.bfloat16, torch.float32

# State rows a thread, and blocks an SM. Decode wants many blocks in flight. Verify is bound by
# shared memory, whose reads a thread's rows share.
_DECODE = {"THREAD_ROWS": 2, "BLOCKS": 6}
_VERIFY = {"THREAD_ROWS": 4, "BLOCKS": 3}

# `DraftRecords.steps`, `DraftRecords.conv_inputs` and the accepted counts; None for decode.
Drafts = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor] | None


class Variant(NamedTuple):
    """What a build of the kernel is specialised on, and the value heads to a key head."""

    conv: bool
    norm: bool
    capacity: int
    bf16_pool: bool
    group: int

    def cluster(self, parts: int) -> int:
        """Return the blocks that must meet, with heads in that many parts."""
        return self.group * parts if self.conv or self.norm or self.capacity else 1


@functools.cache
def kernels(variant: Variant) -> tuple[Kernel, ...]:
    """Return one build, set up for heads in 1, 2 and 4 parts, or as many of those as it allows."""
    shared_bytes = max(variant.capacity, 1) * (9 * _SIZE * 4 + 48) + 16
    defines = {
        "CONV": variant.conv,
        "NORM": variant.norm,
        "CAPACITY": variant.capacity,
        "BF16_POOL": variant.bf16_pool,
        "SHARED_BYTES": shared_bytes,
        **(_VERIFY if variant.capacity else _DECODE),
    }
    splits = [parts for parts in (1, 2, 4) if parts * 16 * defines["THREAD_ROWS"] <= _SIZE]
    clusters = map(variant.cluster, splits)
    return tuple(
        Kernel(_SOURCE, "kda_step", _SIZE, shared_bytes, defines, cluster, overlap=True)
        for cluster in clusters
        if cluster <= _LARGEST_CLUSTER
    )


def refusal(call: StepCall, drafts: Drafts = None) -> str | None:
    """Say why this kernel cannot take the call, or return None."""
    inputs, pool = call.inputs, call.state_pool
    if pool.shape[2:] != (_SIZE, _SIZE) or pool.shape[1] // inputs.q.shape[1] not in _GROUPS:
        return f"it needs heads of size {_SIZE}, in groups of {_GROUPS}"
    if call.conv_pool is not None and call.conv_pool.shape[2] != 3:
        return "it needs a convolution of width 4"
    if inputs.dt_bias is None or not (inputs.use_qk_l2norm and inputs.use_beta_sigmoid):
        return "it needs raw inputs, with A_log and dt_bias"
    if not _all_are(_BF16, inputs.q, inputs.g, inputs.beta, call.output_gate):
        return "it needs bf16 activations"
    if pool.dtype not in (_FP32, _BF16) or not _all_are(
        _FP32, inputs.A_log, inputs.dt_bias, call.conv_weight, call.norm_weight
    ):
        return "it needs float32 parameters, and a float32 or bf16 pool"
    if call.state_indices.shape[0] > _LARGEST_BATCH:
        return f"it takes at most {_LARGEST_BATCH} requests"
    alignment = pool.data_ptr() | pool.stride(0) * pool.element_size() | _address(call.conv_weight)
    if drafts is not None:
        alignment |= drafts[0].data_ptr() | drafts[0].stride(0) * 4
    if alignment % 16:
        return "it needs the states, records and conv weight to be 16-byte aligned"
    return _build_failure(kernels(_variant(call, drafts)), pool.device)


def launches(call: StepCall, drafts: Drafts = None) -> list[Launch]:
    """Describe the one launch."""
    inputs, pool, slots = call.inputs, call.state_pool, call.state_indices
    batch, (num_slots, heads, _, _), device = slots.shape[0], pool.shape, pool.device
    if batch == 0:
        return []
    steps, conv_inputs, accepted = drafts or (None, None, None)
    variant = _variant(call, drafts)
    choices = kernels(variant)
    parts = HOPPER_PARTS.choose(
        verify=drafts is not None,
        bf16_pool=variant.bf16_pool,
        heads=batch * heads,
        blocks=choices[0].defines["BLOCKS"],
        multiprocessors=multiprocessor_count(device),
    )
    parts_log2 = min(parts.bit_length(), len(choices)) - 1
    launch = choices[parts_log2].bind(
        device,
        (heads << parts_log2, batch, 1),
        **{name: _rows(getattr(inputs, name)) for name in ("q", "k", "v", "g", "beta")},
        out=_rows(call.out),
        output_gate=_rows(call.output_gate),
        windows=_rows(call.conv_pool),
        conv_inputs=_rows(conv_inputs),
        records=_rows(steps),
        states=dict(base=pool, pitch=pool.stride(0) // 4),
        A_log=inputs.A_log,
        dt_bias=inputs.dt_bias,
        norm_weight=call.norm_weight,
        taps=call.conv_weight,
        slots=slots,
        accepted=accepted,
        num_slots=num_slots,
        lower_bound=inputs.lower_bound or 0.0,
        scale=inputs.scale,
        norm_eps=call.norm_eps,
        heads=heads,
        count=call.out.shape[0] // batch,
        group_log2=variant.group.bit_length() - 1,
        parts_log2=parts_log2,
        bounded=inputs.lower_bound is not None,
        gate_per_head=inputs.g.dim() == 2,
        silu_gate=call.gate_activation == "silu",
        wide_slots=slots.dtype == torch.int64,
        wide_accepted=accepted is not None and accepted.dtype == torch.int64,
    )
    return [launch]


def _rows(tensor: torch.Tensor | None) -> dict[str, object]:
    return dict(base=tensor, pitch=0 if tensor is None else tensor.stride(0))


def _variant(call: StepCall, drafts: Drafts) -> Variant:
    return Variant(
        call.conv_pool is not None,
        call.output_gate is not None,
        0 if drafts is None else drafts[0].shape[2],
        call.state_pool.dtype == _BF16,
        call.out.shape[1] // call.inputs.q.shape[1],
    )


def _build_failure(choices: tuple[Kernel, ...], device: torch.device) -> str | None:
    """Load every choice now, so that no later batch size stalls."""
    return next(filter(None, (kernel.refusal(device) for kernel in choices)), None)


def _all_are(dtype: torch.dtype, *tensors: torch.Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype == dtype for tensor in tensors)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
