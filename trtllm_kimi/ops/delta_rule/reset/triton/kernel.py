"""The Triton kernel for the row reset."""

import math

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.reset.call import ResetCall
from trtllm_kimi.ops.runtime.checks import is_dense_from

BLOCK = 8192


@triton.jit(
    do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["slots_ptr", "resumed_ptr"]
)
def _reset_rows_kernel(
    state_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    resumed_ptr: tl.tensor,
    state_stride: tl.tensor,
    conv_strides: tl.tuple,
    num_slots: tl.tensor,
    state_size: tl.tensor,
    conv_size: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A conv row is a sequence of runs of RUN elements, each with a stride; 0 if it is dense."""
    slot = tl.load(slots_ptr + tl.program_id(0)).to(tl.int64)
    fresh = tl.load(resumed_ptr + tl.program_id(0)) == 0
    if fresh & (slot >= 0) & (slot < num_slots):
        offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.store(state_ptr + slot * state_stride + offsets, 0.0, offsets < state_size)
        if conv_ptr is not None:
            places = offsets
            if RUN:
                run, index = (offsets // RUN).to(tl.int64), (offsets % RUN).to(tl.int64)
                places = run * conv_strides[1] + index * conv_strides[2]
            tl.store(conv_ptr + slot * conv_strides[0] + places, 0.0, offsets < conv_size)


def reset(call: ResetCall) -> None:
    """Launch the kernel on checked arguments."""
    recurrent_states, state_indices, has_initial_states, conv_states = call
    state_size = math.prod(recurrent_states.shape[1:])
    conv_size = 0 if conv_states is None else math.prod(conv_states.shape[1:])
    run = 0
    if conv_states is not None and conv_states.dim() == 3:
        if conv_states.stride(1) < conv_states.stride(2):
            conv_states = conv_states.mT
        run = 0 if is_dense_from(conv_states, 1) else conv_states.shape[2]
    conv_strides = None if conv_states is None else conv_states.stride()
    _reset_rows_kernel[(state_indices.shape[0], -(-max(state_size, conv_size) // BLOCK))](
        recurrent_states, conv_states, state_indices, has_initial_states,
        recurrent_states.stride(0), conv_strides, recurrent_states.shape[0],
        state_size, conv_size, run, BLOCK,
    )  # fmt: skip
