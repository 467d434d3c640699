"""The structs of params.cuh and staging.cu, and how tensors fill their fields."""

from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops.runtime.cuda import F32, I32, I64, POINTER, TENSOR_MAP, Array, Scratch, Struct

HEAD_SIZE = 128
HISTORY = 3
PIECE_BYTES = HEAD_SIZE * (6 * HEAD_SIZE + 4)
MOST_COPIES = 5

_TYPED = Struct({"data": POINTER, "element_bytes": I64})
_ROWS = Struct({"data": POINTER, "pitch": I64})
PARAMS = Struct(
    {
        "inputs": Array(TENSOR_MAP, 4),
        "outputs": Array(TENSOR_MAP, 2),
        "pieces": POINTER,
        "partials": _ROWS,
        "g pool beta a_log dt_bias conv_weight norm_weight": _TYPED,
        "raw": Array(_ROWS, 3),
        "output_gate out": _ROWS,
        "windows": Struct({"data": POINTER, "slot_pitch channel_pitch token_pitch length": I64}),
        "state_indices cu_seqlens resumed source_indices": _TYPED,
        "snapshot_positions snapshot_indices": _TYPED,
        "g_pitch pool_pitch beta_pitch": I64,
        "piece_tokens least_pieces places slices": I32,
        "tokens heads key_heads rows slots snapshots": I32,
        "normalize beta_is_raw": I32,
        "scale lower_bound norm_eps": F32,
        "group": I32,
    }
)
COPY_PARAMS = Struct(
    {"copies": Array(Struct({"source target": _ROWS, "runs": I64}), MOST_COPIES), "tokens": I64}
)
SORT_PARAMS = Struct(
    {"positions indices": _TYPED, "sorted_positions sorted_indices": POINTER, "rows count": I64}
)


class Rows(NamedTuple):
    """A tensor `[T, heads, 128]`, or a copy of it, counted in words of 16 bits."""

    data: torch.Tensor | Scratch | None
    pitch: int
    width: int

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> "Rows":
        if tensor is None:
            return cls(None, 0, 0)
        words = tensor.itemsize // 2
        return cls(tensor, tensor.stride(0) * words, tensor.shape[1] * HEAD_SIZE * words)

    def field(self) -> dict[str, Any]:
        return dict(data=self.data, pitch=self.pitch)


def typed(tensor: torch.Tensor | None) -> dict[str, Any]:
    """Return the fields of `Reals` or `Indices`."""
    return dict(data=tensor, element_bytes=0 if tensor is None else tensor.itemsize)


def windows(pool: torch.Tensor | None) -> dict[str, Any]:
    """Return the fields of `Windows`."""
    *pitches, length = (0, 0, 0, 0) if pool is None else (*pool.stride(), pool.shape[2])
    names = ("slot_pitch", "channel_pitch", "token_pitch")
    return dict(zip(names, pitches, strict=True), data=pool, length=length)
