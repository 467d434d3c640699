"""Sequential verify and commit: the specification, and the fallback. Both can be captured."""

import torch

from trtllm_kimi.ops.delta_rule.conv.reference import convolve
from trtllm_kimi.ops.delta_rule.inputs import activate
from trtllm_kimi.ops.delta_rule.pool_rows import gather_rows, is_real, scatter_rows, where_rows
from trtllm_kimi.ops.delta_rule.stages import pack_channels, with_channels
from trtllm_kimi.ops.delta_rule.step.call import CommitCall, VerifyCall
from trtllm_kimi.ops.delta_rule.step.reference import write_output


def commit(call: CommitCall) -> None:
    """Replay the accepted records into the pools."""
    state_pool, conv_pool, records, slots, rows, num_accepted = call[:6]
    _, _, value_size, key_size = state_pool.shape
    slots = torch.where(is_real(records.steps, rows), slots, -1)
    steps = gather_rows(records.steps, rows)
    state = gather_rows(state_pool, slots).to(steps.dtype)
    for token, step in enumerate(steps.unbind(2)):
        decay, key, update = step.split([key_size, key_size, value_size], dim=-1)
        advanced = state * decay.unsqueeze(-2) + update.unsqueeze(-1) * key.unsqueeze(-2)
        state = where_rows(token < num_accepted, advanced, state)
    scatter_rows(state_pool, slots, state)
    if conv_pool is not None and records.conv_inputs is not None:
        window = gather_rows(conv_pool, slots)
        for token, x in enumerate(gather_rows(records.conv_inputs, rows).unbind(1)):
            shifted = torch.cat([window[..., 1:], x.unsqueeze(-1)], dim=-1)
            window = where_rows(token < num_accepted, shifted, window)
        scatter_rows(conv_pool, slots, window)


def verify(verify_call: VerifyCall) -> None:
    """Commit, then run and record the new tokens on a copy of the state."""
    call, (records, rows, num_accepted, bounds, count) = verify_call
    slots, out = call.state_indices, call.out
    if num_accepted is not None:
        commit(CommitCall(call.state_pool, call.conv_pool, records, slots, rows, num_accepted))
    real = is_real(call.state_pool, slots) & is_real(records.steps, rows)
    if bounds is None:
        bounds = count * torch.arange(len(slots) + 1, device=out.device)
    # Every chain is padded to `count` tokens, with -1 where it has none.
    chains = bounds[:-1, None] + torch.arange(count, device=out.device)
    present = real[:, None] & (chains < bounds[1:, None]) & is_real(out, chains)
    chains = torch.where(present, chains, -1).flatten()
    q, k, v, g, beta = (gather_rows(x, chains) for x in call.inputs[:5])
    inputs = call.inputs._replace(q=q, k=k, v=v, g=g, beta=beta)
    if not (call.conv_weight is None or call.conv_pool is None or records.conv_inputs is None):
        raw = pack_channels(inputs).unflatten(0, present.shape)
        _record(records.conv_inputs, rows, present, raw)
        history = torch.cat([gather_rows(call.conv_pool, slots), raw.mT], dim=-1)
        inputs = with_channels(inputs, convolve(history, call.conv_weight).mT.flatten(0, 1))
    tokens = [x.unflatten(0, present.shape) for x in activate(inputs)]
    state = gather_rows(call.state_pool, slots).to(tokens[0].dtype)
    outputs, steps = [], []
    for index in range(count):
        q, k, v, decay, beta = (x[:, index] for x in tokens)
        state = state * decay.unsqueeze(-2)
        update = beta.unsqueeze(-1) * (v - (state * k.unsqueeze(-2)).sum(-1))
        state = state + update.unsqueeze(-1) * k.unsqueeze(-2)
        outputs.append((state * q.unsqueeze(-2)).sum(-1))
        steps.append(torch.cat([decay.expand_as(k), k, update], dim=-1))
    _record(records.steps.transpose(1, 2), rows, present, torch.stack(steps, dim=1))
    packed, computed = state.new_zeros(out.shape), out.new_zeros(len(out), dtype=torch.bool)
    scatter_rows(packed, chains, torch.stack(outputs, dim=1).flatten(0, 1))
    scatter_rows(computed, chains, present.flatten())
    write_output(call, packed, computed)


def _record(
    records: torch.Tensor, rows: torch.Tensor, present: torch.Tensor, tokens: torch.Tensor
) -> None:
    """Write those of `tokens`, `[B, count, ...]`, that are present into their requests' rows."""
    records = records[:, : present.shape[1]]
    old = gather_rows(records, rows)
    new = where_rows(present.flatten(), tokens.flatten(0, 1), old.flatten(0, 1))
    scatter_rows(records, torch.where(present[:, 0], rows, -1), new.view(old.shape))
