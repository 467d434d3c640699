"""Rows of a pool, named by slot: the checks on slot lists, and access for the references.

A slot outside the pool is padding. Gather and scatter read nothing on the host, so a reference
built on them can be captured in a graph.
"""

import torch

from trtllm_kimi.ops.runtime.checks import INDEX_DTYPES, check_tensor


def check_indices(name: str, indices: torch.Tensor, rows: int | str, device: torch.device) -> None:
    """Check a dense vector of slots or counts."""
    check_tensor(name, indices, (rows,), INDEX_DTYPES, device, dense_from=0)


def check_sequences(
    device: torch.device,
    state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_states: torch.Tensor | None,
    initial_state_indices: torch.Tensor | None,
    snapshot_positions: torch.Tensor | None,
    snapshot_indices: torch.Tensor | None,
) -> None:
    """Check the tables that describe a prefill's packed sequences."""
    check_indices("state_indices", state_indices, "rows", device)
    rows = state_indices.shape[0]
    check_indices("cu_seqlens", cu_seqlens, rows + 1, device)
    if (resumed := has_initial_states) is not None:
        check_tensor("has_initial_states", resumed, (rows,), (torch.bool,), device, dense_from=0)
    if initial_state_indices is not None:
        check_indices("initial_state_indices", initial_state_indices, rows, device)
    positions, slots = snapshot_positions, snapshot_indices
    if positions is not None and slots is not None:
        shape = (rows, "snapshots")
        check_tensor("snapshot_positions", positions, shape, INDEX_DTYPES, device, dense_from=0)
        check_tensor("snapshot_indices", slots, positions.shape, INDEX_DTYPES, device, dense_from=0)
    elif positions is not None or slots is not None:
        raise ValueError("snapshot_positions and snapshot_indices must be given together")


def is_real(pool: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Tell which slots lie in the pool."""
    return (slots >= 0) & (slots < pool.shape[0])


def where_rows(chosen: torch.Tensor, x: torch.Tensor, other: torch.Tensor | float) -> torch.Tensor:
    """Take the chosen rows from `x` and the rest from `other`."""
    return torch.where(chosen.view(-1, *[1] * (x.dim() - 1)), x, other)


def gather_rows(pool: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Copy rows out of a pool; padding reads as zeros."""
    if pool.shape[0] == 0:
        return pool.new_zeros(len(slots), *pool.shape[1:])
    real = is_real(pool, slots)
    return where_rows(real, pool[slots * real], 0.0)


def scatter_rows(pool: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Copy rows into a pool; padding changes nothing."""
    if pool.shape[0] == 0 or len(slots) == 0:
        return
    # Padding repeats a real row's write. If there is none, it rewrites slot 0 with itself.
    real = is_real(pool, slots)
    source = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    pool[(slots * real)[source]] = where_rows(real[source], rows[source].to(pool.dtype), pool[:1])
