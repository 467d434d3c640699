"""The specification of `kda_prefill`: a token loop. It reads the indices on the host."""

import torch

from trtllm_kimi.ops.delta_rule.conv import reference as conv
from trtllm_kimi.ops.delta_rule.conv.call import ConvPrefillCall
from trtllm_kimi.ops.delta_rule.inputs import Activated, KdaInputs, activate, delta_rule_step
from trtllm_kimi.ops.delta_rule.norm.reference import gated_rms_norm
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.stages import pack_channels, with_channels


def run(call: PrefillCall) -> None:
    """Compute the call in float32, or in float64 for float64 inputs, rounding only its end."""
    bounds = call.cu_seqlens.tolist()
    if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(call.out):
        raise ValueError(f"cu_seqlens must ascend within [0, {len(call.out)}], got {bounds}")
    tokens = activate(_convolved(call))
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
    if call.output_gate is not None and call.norm_weight is not None:
        out = gated_rms_norm(
            out, call.output_gate, call.norm_weight, call.norm_eps, call.gate_activation
        )
    call.out.copy_(out)


def _convolved(call: PrefillCall) -> KdaInputs:
    if call.conv_weight is None or call.conv_pool is None:
        return call.inputs
    raw, slots, sources = pack_channels(call.inputs), call.state_indices, call.initial_state_indices
    out = raw.new_empty(raw.shape, dtype=torch.promote_types(raw.dtype, torch.float32))
    conv.prefill(
        ConvPrefillCall(
            raw, call.conv_weight, call.conv_pool, slots, call.cu_seqlens, call.has_initial_states,
            slots if sources is None else sources, call.snapshot_positions, call.snapshot_indices,
            out,
        )
    )  # fmt: skip
    return with_channels(call.inputs, out)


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
