"""The specification of `kda_prefill`: a token loop. It reads the indices on the host."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import Activated, activate, delta_rule_step
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall


def run(call: PrefillCall) -> None:
    """Compute the call in float32, or in float64 for float64 inputs."""
    bounds = call.cu_seqlens.tolist()
    if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(call.out):
        raise ValueError(f"cu_seqlens must ascend within [0, {len(call.out)}], got {bounds}")
    tokens = activate(call.inputs)
    out = torch.zeros_like(tokens.v)
    pool = call.state_pool
    for row, slot in enumerate(call.state_indices.tolist()):
        if not 0 <= slot < len(pool):
            continue
        start, length = bounds[row], bounds[row + 1] - bounds[row]
        snapshots = _snapshots(call, row)
        state = _initial_state(call, row, slot).to(out.dtype, copy=True)
        for position in range(length + 1):
            for snapshot_slot in snapshots.get(position, ()):
                pool[snapshot_slot] = state
            if position < length:
                token = Activated(*(x[start + position] for x in tokens))
                out[start + position], state = delta_rule_step(state, token)
        pool[slot] = state
    call.out.copy_(out)


def _initial_state(call: PrefillCall, row: int, slot: int) -> torch.Tensor:
    pool = call.state_pool
    source = slot if call.initial_state_indices is None else int(call.initial_state_indices[row])
    resumed = call.has_initial_states is not None and bool(call.has_initial_states[row])
    return pool[source] if resumed and 0 <= source < len(pool) else torch.zeros_like(pool[slot])


def _snapshots(call: PrefillCall, row: int) -> dict[int, list[int]]:
    """Return the slots to write at each position of a row."""
    slots: dict[int, list[int]] = {}
    if call.snapshot_positions is not None and call.snapshot_indices is not None:
        positions, indices = call.snapshot_positions[row], call.snapshot_indices[row]
        for position, slot in zip(positions.tolist(), indices.tolist(), strict=True):
            if 0 <= slot < len(call.state_pool):
                slots.setdefault(position, []).append(slot)
    return slots
