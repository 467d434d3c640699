"""The pools, records and lists as the structs of state.cuh, for both launchers."""

import torch

from trtllm_kimi.ops.delta_rule.conv.op import kernel_refusal as conv_refusal
from trtllm_kimi.ops.delta_rule.step.records import DraftRecords
from trtllm_kimi.ops.runtime.cuda import BOOL, I32, I64, POINTER, Struct

SIZE = 128
ROWS = Struct({"base": POINTER, "pitch": I64})
LIST = Struct({"base": POINTER, "pitch": I32, "wide": BOOL})
_LARGEST_BATCH = 2**16 - 1


def pool_refusal(
    state_pool: torch.Tensor,
    conv_pool: torch.Tensor | None,
    records: DraftRecords | None,
    slots: torch.Tensor,
) -> str | None:
    """Say why the kernels cannot take these pools, or so many slots."""
    if state_pool.shape[2:] != (SIZE, SIZE):
        return f"it needs heads of size {SIZE}"
    if state_pool.dtype == torch.float64:
        return "it needs a float32 or bf16 pool"
    if conv_pool is not None and (reason := conv_refusal(conv_pool)):
        return reason
    if slots.shape[0] > _LARGEST_BATCH:
        return f"it takes at most {_LARGEST_BATCH} requests"
    vectors = [state_pool] if records is None else [state_pool, records.steps]
    if any((x.data_ptr() | x.stride(0) * x.itemsize) % 16 for x in vectors):
        return "it needs the states and records to be 16-byte aligned"
    return None


def pool_fields(
    state_pool: torch.Tensor, conv_pool: torch.Tensor | None, slots: torch.Tensor
) -> dict[str, object]:
    """Return the fields that lead to a request's state and window."""
    _, channel_pitch, age_pitch = (0, 0, 0) if conv_pool is None else conv_pool.stride()
    return dict(
        states=dict(base=state_pool, pitch=state_pool.stride(0) // 4),
        windows=as_rows(conv_pool),
        channel_pitch=channel_pitch,
        age_pitch=age_pitch,
        slots=as_list(slots),
        num_slots=state_pool.shape[0],
    )


def record_fields(
    records: DraftRecords | None, rows: torch.Tensor | None, accepted: torch.Tensor | None
) -> dict[str, object]:
    """Return the fields that lead to a request's accepted records."""
    steps, conv_inputs = records or (None, None)
    return dict(
        records=as_rows(steps),
        conv_inputs=as_rows(conv_inputs),
        num_records=0 if steps is None else steps.shape[0],
        record_rows=as_list(rows),
        accepted=as_list(accepted),
    )


def as_rows(tensor: torch.Tensor | None) -> dict[str, object]:
    """Return a `Rows`."""
    return dict(base=tensor, pitch=0 if tensor is None else tensor.stride(0))


def as_list(tensor: torch.Tensor | None) -> dict[str, object]:
    """Return a `List`."""
    words, stride = (0, 0) if tensor is None else (tensor.itemsize // 4, tensor.stride(0))
    return dict(base=tensor, pitch=stride * words, wide=words == 2)
