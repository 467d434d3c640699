"""`Mxfp4Experts`: a layer's experts, packed from a checkpoint's tensors."""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from trtllm_kimi.ops.experts import layout
from trtllm_kimi.ops.experts.layout import CHUNK_BYTES, CHUNK_COLUMNS, GROUP, PANEL_ROWS
from trtllm_kimi.ops.runtime.checks import check_tensor

_BYTES_AT_ONCE = 2**25  # of the checkpoint; packing them takes about six times as much
_UINT8 = (torch.uint8,)


class Mxfp4Experts(NamedTuple):
    """The weights that `routed_experts` takes. Make them with `pack`.

    The fields' layout is private and may change, so do not save them. A panel of `gate_up` is 64
    rows of the gate, then the same rows of up. In `down`, row 4 * lane group + 2 * half + h of a
    panel's 128 is its (half, lane group, h). Both are padded with zeros to whole chunks.
    """

    gate_up: torch.Tensor
    gate_up_exponents: torch.Tensor
    down: torch.Tensor
    down_exponents: torch.Tensor
    hidden_size: int
    intermediate_size: int

    @classmethod
    def pack(
        cls,
        w1: torch.Tensor,
        w1_scale: torch.Tensor,
        w3: torch.Tensor,
        w3_scale: torch.Tensor,
        w2: torch.Tensor,
        w2_scale: torch.Tensor,
    ) -> "Mxfp4Experts":
        """Copy a checkpoint's stacked tensors, at any strides, into the kernels' layout.

        A byte holds two E2M1 values, the even column in its low nibble, and a scale byte
        multiplies 32 columns by 2^(byte - 127). L and I are multiples of 32.

        Args:
            w1: The gate, uint8 `[E, I, L / 2]`.
            w1_scale: uint8 `[E, I, L / 32]`.
            w3: The up projection, like `w1`.
            w3_scale: Like `w1_scale`.
            w2: The down projection, uint8 `[E, L, I / 2]`.
            w2_scale: uint8 `[E, L, I / 32]`.

        Raises:
            ValueError: A shape does not fit, or a scale is 255, which means NaN.
        """
        count, inner, hidden = _check_checkpoint(w1, w1_scale, w3, w3_scale, w2, w2_scale)
        tensors = [w1.new_empty(shape) for shape in _shapes(count, hidden, inner)]
        step = max(1, _BYTES_AT_ONCE // (inner * hidden))
        for start in range(0, count, step):
            part = slice(start, start + step)
            gate_up = (
                _gate_up(w1[part], w3[part], 2),
                _gate_up(w1_scale[part], w3_scale[part], GROUP),
            )
            down = _down(w2[part], 2), _down(w2_scale[part], GROUP)
            packed = *layout.pack_panels(*gate_up), *layout.pack_panels(*down)
            for tensor, values in zip(tensors, packed, strict=True):
                tensor[part] = values
        return cls(tensors[0], tensors[1], tensors[2], tensors[3], hidden, inner)

    @property
    def num_experts(self) -> int:
        return self.gate_up.shape[0]

    @property
    def device(self) -> torch.device:
        return self.gate_up.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self[:4])


def check_experts(experts: Mxfp4Experts) -> None:
    """Raise unless the fields fit together as `pack` made them."""
    if not isinstance(experts, Mxfp4Experts):
        raise TypeError(f"experts must come from Mxfp4Experts.pack, got {type(experts).__name__}")
    shapes = _shapes(experts.num_experts, experts.hidden_size, experts.intermediate_size)
    for name, shape in zip(experts._fields, shapes, strict=False):
        tensor = getattr(experts, name)
        check_tensor(f"experts.{name}", tensor, shape, _UINT8, experts.device, dense_from=0)


def unpack_expert(experts: Mxfp4Experts, index: int) -> tuple[torch.Tensor, ...]:
    """Return an expert's gate and up `[I, L]` and down `[L, I]`, exactly, in float64."""
    hidden, inner = experts.hidden_size, experts.intermediate_size
    gate_up = layout.unpack_panels(experts.gate_up[index], experts.gate_up_exponents[index])
    down = layout.unpack_panels(experts.down[index], experts.down_exponents[index])
    gate, up = gate_up.transpose(0, 1).flatten(1, 3)[:, :inner, :hidden]
    return gate, up, down.transpose(1, 2).flatten(0, 3)[:hidden, :inner]


def _shapes(count: int, hidden: int, inner: int) -> list[tuple[int, ...]]:
    inner_chunks, hidden_chunks = -(-inner // CHUNK_COLUMNS), -(-hidden // CHUNK_COLUMNS)
    hidden_panels = -(-hidden // PANEL_ROWS)
    return [
        (count, inner_chunks, hidden_chunks, CHUNK_BYTES),
        (count, inner_chunks, PANEL_ROWS),
        (count, hidden_panels, inner_chunks, CHUNK_BYTES),
        (count, hidden_panels, PANEL_ROWS),
    ]


def _padded(matrices: torch.Tensor, rows: int, columns_per_byte: int) -> torch.Tensor:
    _, height, width = matrices.shape
    return pad(matrices, (0, -width % (CHUNK_COLUMNS // columns_per_byte), 0, -height % rows))


def _gate_up(gate: torch.Tensor, up: torch.Tensor, columns_per_byte: int) -> torch.Tensor:
    halves = [_padded(each, PANEL_ROWS // 2, columns_per_byte) for each in (gate, up)]
    return torch.stack([half.unflatten(1, (-1, 32, 2)) for half in halves], dim=2)


def _down(down: torch.Tensor, columns_per_byte: int) -> torch.Tensor:
    return _padded(down, PANEL_ROWS, columns_per_byte).unflatten(1, (-1, 32, 2, 2)).transpose(2, 3)


def _check_checkpoint(w1: torch.Tensor, *others: torch.Tensor) -> tuple[int, int, int]:
    check_tensor("w1", w1, ("E", "I", "L / 2"), _UINT8)
    count, inner, hidden = w1.shape[0], w1.shape[1], 2 * w1.shape[2]
    if not w1.numel() or inner % GROUP or hidden % GROUP:
        raise ValueError(
            f"w1 must hold at least one expert, with widths that are multiples of {GROUP}; "
            f"got {count} of {inner} by {hidden}"
        )
    shapes = {
        "w1_scale": (count, inner, hidden // GROUP),
        "w3": (count, inner, hidden // 2),
        "w3_scale": (count, inner, hidden // GROUP),
        "w2": (count, hidden, inner // 2),
        "w2_scale": (count, hidden, inner // GROUP),
    }
    for (name, shape), tensor in zip(shapes.items(), others, strict=True):
        check_tensor(name, tensor, shape, _UINT8, w1.device)
        if name.endswith("scale") and not tensor.is_meta and tensor.amax() == 255:
            expert, row, _ = (tensor == 255).nonzero()[0].tolist()
            raise ValueError(f"{name} is 255, which means NaN, in row {row} of expert {expert}")
    return count, inner, hidden
