"""Chooses a variant of kernel.cu and launches it. layout.cuh defines the terms used here."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.step.call import StepCall
from trtllm_kimi.ops.runtime.cuda import Kernel
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_SOURCE = Path(__file__).with_name("kernel.cu")
_STEP = "Pq" * 11 + "6P q 3f 4i 5?"  # struct Step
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
        Kernel(_SOURCE, "kda_step", _STEP, _SIZE, shared_bytes, defines, cluster, overlap=True)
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


def run(call: StepCall, drafts: Drafts = None) -> None:
    """Launch the kernel."""
    inputs, pool, slots = call.inputs, call.state_pool, call.state_indices
    batch, (num_slots, heads, _, _), device = slots.shape[0], pool.shape, pool.device
    if batch == 0:
        return
    steps, conv_inputs, accepted = drafts or (None, None, None)
    rows: list[int] = []
    for x in (*inputs[:5], call.out, call.output_gate, call.conv_pool, conv_inputs, steps):
        rows += (0, 0) if x is None else (x.data_ptr(), x.stride(0))
    vectors = (inputs.A_log, inputs.dt_bias, call.norm_weight, call.conv_weight, slots, accepted)
    variant = _variant(call, drafts)
    choices = kernels(variant)
    parts_log2 = min(_parts_log2(batch * heads, variant, device), len(choices) - 1)
    choices[parts_log2].launch(
        device,
        (heads << parts_log2, batch, 1),
        *rows,
        pool.data_ptr(),
        pool.stride(0) // 4,
        *map(_address, vectors),
        num_slots,
        inputs.lower_bound or 0.0,
        inputs.scale,
        call.norm_eps,
        heads,
        call.out.shape[0] // batch,
        variant.group.bit_length() - 1,
        parts_log2,
        inputs.lower_bound is not None,
        inputs.g.dim() == 2,
        call.gate_activation == "silu",
        slots.dtype == torch.int64,
        accepted is not None and accepted.dtype == torch.int64,
    )


def _parts_log2(heads: int, variant: Variant, device: torch.device) -> int:
    """Each part repeats the preamble, so cut only as finely as it pays."""
    multiprocessors = multiprocessor_count(device)
    if variant.capacity:
        # Verify's preamble is long: halves gain 12% while they fit in one wave, then lose 5%.
        return int(2 * heads <= _VERIFY["BLOCKS"] * multiprocessors)
    # A quarter is a single pass. In bf16 it is too few bytes, unless SMs would otherwise idle.
    return 1 if variant.bf16_pool and 2 * heads > multiprocessors else 2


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
