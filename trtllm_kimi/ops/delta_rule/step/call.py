"""The checked arguments of a generation step, which decode and verify share."""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.conv import op as conv
from trtllm_kimi.ops.delta_rule.inputs import KdaInputs
from trtllm_kimi.ops.delta_rule.step.records import DraftRecords
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import INDEX_DTYPES, check_tensor

KERNEL_HEAD_SIZES = (32, 64, 128, 256)
_READ = ("q", "k", "v", "g", "beta", "output_gate", "state_pool", "conv_pool")
# Several programs may read one head's q, k and g, so those cannot be overwritten.
_IN_PLACE = ("v", "output_gate")


class StepCall(NamedTuple):
    """The fields are documented at `kda_decode`."""

    inputs: KdaInputs
    out: torch.Tensor
    state_pool: torch.Tensor
    state_indices: torch.Tensor
    conv_weight: torch.Tensor | None
    conv_pool: torch.Tensor | None
    output_gate: torch.Tensor | None
    norm_weight: torch.Tensor | None
    norm_eps: float
    gate_activation: str


class CommitCall(NamedTuple):
    """The checked arguments of `kda_commit`."""

    state_pool: torch.Tensor
    conv_pool: torch.Tensor | None
    records: DraftRecords
    state_indices: torch.Tensor
    record_indices: torch.Tensor
    num_accepted: torch.Tensor
    routes: torch.Tensor | None = None  # These two are explained in `layer_stack`.
    layers: torch.Tensor | None = None


class Drafts(NamedTuple):
    """What `kda_verify` takes beyond a decode's arguments."""

    records: DraftRecords
    record_indices: torch.Tensor
    num_accepted: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    max_query_len: int  # without `cu_seqlens`, every request has exactly so many tokens


class VerifyCall(NamedTuple):
    """The checked arguments of `kda_verify`."""

    step: StepCall
    drafts: Drafts


def check_slots(name: str, slots: torch.Tensor, rows: int | str, device: torch.device) -> None:
    """Check a vector of slots, which may be a column of a host's table."""
    check_tensor(name, slots, (rows,), INDEX_DTYPES, device)


def check_aliases(call: StepCall) -> None:
    """Check where a caller's `out` lies, after `check_stages`."""
    read = (*call.inputs[:5], call.output_gate, call.state_pool, call.conv_pool)
    check_apart(call.out, _READ, read, _IN_PLACE)


def kernel_refusal(
    state_pool: torch.Tensor, conv_pool: torch.Tensor | None, dtype: torch.dtype
) -> str | None:
    """Say why the Triton kernels cannot take these pools, with activations of this dtype."""
    _, _, value_size, key_size = state_pool.shape
    if key_size not in KERNEL_HEAD_SIZES or value_size not in KERNEL_HEAD_SIZES:
        return f"it needs head sizes in {KERNEL_HEAD_SIZES}, got {key_size} and {value_size}"
    if torch.float64 in (dtype, state_pool.dtype):
        return "it does not compute in float64"
    return None if conv_pool is None else conv.kernel_refusal(conv_pool)


def commit_refusal(call: CommitCall) -> str | None:
    """Say why the Triton kernel cannot take a commit."""
    return kernel_refusal(call.state_pool, call.conv_pool, call.records.steps.dtype)


def step_refusal(call: StepCall) -> str | None:
    """Say why the Triton kernels cannot take a step."""
    return kernel_refusal(call.state_pool, call.conv_pool, call.out.dtype)
