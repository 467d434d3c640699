"""The small kernels around the main one: aligned copies, sorted snapshots and saved windows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.hopper import params
from trtllm_kimi.ops.delta_rule.prefill.hopper.params import HEAD_SIZE, Rows, typed
from trtllm_kimi.ops.runtime.cuda import SM90, Kernel, Launch, Scratch, Source

ALIGNMENT = 16
# `Stops` in task.cuh takes this many entries of a row in any order.
_UNSORTED_SNAPSHOTS = 32
_RUNS_PER_BLOCK = 8

_SOURCE = Source(
    Path(__file__).with_name("staging.cu"),
    SM90,
    {
        "kda_prefill_copy": params.COPY_PARAMS,
        "kda_prefill_sort": params.SORT_PARAMS,
        "kda_prefill_windows": params.PARAMS,
    },
)
_COPY = Kernel(_SOURCE, "kda_prefill_copy", HEAD_SIZE)
_SORT = Kernel(_SOURCE, "kda_prefill_sort", HEAD_SIZE)
SAVE_WINDOWS = Kernel(_SOURCE, "kda_prefill_windows", HEAD_SIZE, overlap=True)
KERNELS = (_COPY, _SORT, SAVE_WINDOWS)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Tell whether every row starts where the copy engine and the wide loads need it to."""
    return (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % ALIGNMENT == 0


def aligned(tensor: torch.Tensor | None) -> Rows:
    """Return the tensor's own rows if they are aligned, or else room for a copy."""
    rows = Rows.of(tensor)
    if tensor is None or not tensor.numel() or is_aligned(tensor):
        return rows
    return Rows(Scratch(tensor.nbytes), rows.width, rows.width)


def copies(pairs: Sequence[tuple[Rows, Rows]], tokens: int, device: torch.device) -> list[Launch]:
    """Describe one launch that copies each source to its target, unless they are all the same."""
    moved = [(source, target) for source, target in pairs if source.data is not target.data]
    if not moved:
        return []
    runs = tokens * max(source.width for source, _ in moved) // HEAD_SIZE
    unused = [(Rows.of(None), Rows.of(None))] * (params.MOST_COPIES - len(moved))
    fields = [
        dict(source=source.field(), target=target.field(), runs=source.width // HEAD_SIZE)
        for source, target in moved + unused
    ]
    grid = (-(-runs // _RUNS_PER_BLOCK), len(moved), 1)
    return [_COPY.bind(device, grid, copies=fields, tokens=tokens)]


def snapshots(call: PrefillCall) -> tuple[list[Launch], dict[str, Any]]:
    """Return the launch that sorts long tables of snapshots, and the main kernel's fields."""
    positions, indices = typed(call.snapshot_positions), typed(call.snapshot_indices)
    rows, count = (0, 0) if call.snapshot_positions is None else call.snapshot_positions.shape
    launches = []
    if rows and count > _UNSORTED_SNAPSHOTS:
        tables = Scratch(8 * rows * count), Scratch(8 * rows * count)
        launch = _SORT.bind(
            call.out.device, (-(-rows * count // HEAD_SIZE), 1, 1),
            positions=positions, indices=indices, rows=rows, count=count,
            sorted_positions=tables[0], sorted_indices=tables[1],
        )  # fmt: skip
        launches.append(launch)
        positions, indices = (dict(data=table, element_bytes=8) for table in tables)
    return launches, dict(snapshot_positions=positions, snapshot_indices=indices, snapshots=count)
