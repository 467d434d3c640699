"""Launches commit.cu."""

import functools
from pathlib import Path

import torch

from trtllm_kimi.ops.delta_rule.step.call import CommitCall
from trtllm_kimi.ops.delta_rule.step.hopper.pools import (
    LIST,
    ROWS,
    SIZE,
    pool_fields,
    pool_refusal,
    record_fields,
)
from trtllm_kimi.ops.delta_rule.step.tuning import HOPPER_COMMIT_BLOCKS
from trtllm_kimi.ops.runtime.cuda import I32, POINTER, SM90, Kernel, Launch, Source, Struct

_COMMIT = Struct(
    {
        "states records conv_inputs windows": ROWS,
        "slots record_rows accepted": LIST,
        "routes layers": POINTER,
        "num_slots num_records channels channel_pitch age_pitch": I32,
    }
)
_SOURCE = Source(Path(__file__).with_name("commit.cu"), SM90, {"kda_commit": _COMMIT})
_PARTS = 4  # blocks to a head


@functools.cache
def kernel(capacity: int, bf16_pool: bool, blocks: int) -> Kernel:
    """Set up a build."""
    shared_bytes = capacity * 3 * SIZE * 4 + 16
    defines = dict(CAPACITY=capacity, BF16_POOL=bf16_pool, BLOCKS=blocks, SHARED_BYTES=shared_bytes)
    return Kernel(_SOURCE, "kda_commit", SIZE, shared_bytes, defines, overlap=True)


def refusal(call: CommitCall) -> str | None:
    """Say why this kernel cannot take the call, or return None."""
    if reason := pool_refusal(*call[:4]):
        return reason
    windows, most = call.conv_pool, _PARTS * SIZE * call.state_pool.shape[1]
    if windows is not None and (windows.itemsize != 2 or windows.shape[1] > most):
        return f"it needs 16-bit windows of at most {most} channels"
    return _kernel_of(call).refusal(call.state_pool.device)


def launches(call: CommitCall) -> list[Launch]:
    """Describe the one launch."""
    pool, windows, slots = call.state_pool, call.conv_pool, call.state_indices
    launch = _kernel_of(call).bind(
        pool.device,
        (_PARTS * pool.shape[1], len(slots), 1 if call.layers is None else len(call.layers)),
        **pool_fields(pool, windows, slots),
        **record_fields(call.records, call.record_indices, call.num_accepted),
        routes=call.routes,
        layers=call.layers,
        channels=0 if windows is None else windows.shape[1],
    )
    return [launch] if len(slots) else []


def _kernel_of(call: CommitCall) -> Kernel:
    bf16_pool = call.state_pool.dtype == torch.bfloat16
    return kernel(call.records.capacity, bf16_pool, HOPPER_COMMIT_BLOCKS.choose())
