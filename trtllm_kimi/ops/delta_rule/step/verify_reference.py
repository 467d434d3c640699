"""Sequential verify and commit: the specification, and the fallback. Both can be captured."""

import torch

from trtllm_kimi.ops.delta_rule.conv.reference import convolve
from trtllm_kimi.ops.delta_rule.inputs import activate
from trtllm_kimi.ops.delta_rule.pool_rows import gather_rows, is_real, scatter_rows, where_rows
from trtllm_kimi.ops.delta_rule.step.call import CommitCall, VerifyCall
from trtllm_kimi.ops.delta_rule.step.reference import pack_channels, with_channels, write_output


def commit(call: CommitCall) -> None:
    """Replay the accepted records into the pools."""
    state_pool, conv_pool, records, slots, num_accepted = call
    _, _, value_size, key_size = state_pool.shape
    steps = gather_rows(records.steps, slots)
    state = gather_rows(state_pool, slots).to(steps.dtype)
    for token, step in enumerate(steps.unbind(2)):
        decay, key, update = step.split([key_size, key_size, value_size], dim=-1)
        advanced = state * decay.unsqueeze(-2) + update.unsqueeze(-1) * key.unsqueeze(-2)
        state = where_rows(token < num_accepted, advanced, state)
    scatter_rows(state_pool, slots, state)
    if conv_pool is not None and records.conv_inputs is not None:
        window = gather_rows(conv_pool, slots)
        for token, x in enumerate(gather_rows(records.conv_inputs, slots).unbind(1)):
            shifted = torch.cat([window[..., 1:], x.unsqueeze(-1)], dim=-1)
            window = where_rows(token < num_accepted, shifted, window)
        scatter_rows(conv_pool, slots, window)


def verify(verify_call: VerifyCall) -> None:
    """Commit, then run and record the new tokens on a copy of the state."""
    call, records, num_accepted = verify_call
    inputs, slots = call.inputs, call.state_indices
    shape = batch, count = len(slots), len(call.out) // len(slots)
    commit(CommitCall(call.state_pool, call.conv_pool, records, slots, num_accepted))
    if not (call.conv_weight is None or call.conv_pool is None or records.conv_inputs is None):
        raw = pack_channels(inputs).unflatten(0, shape)
        scatter_rows(records.conv_inputs[:, :count], slots, raw)
        history = torch.cat([gather_rows(call.conv_pool, slots), raw.mT], dim=-1)
        inputs = with_channels(inputs, convolve(history, call.conv_weight).mT.flatten(0, 1))
    tokens = [x.unflatten(0, shape) for x in activate(inputs)]
    state = gather_rows(call.state_pool, slots).to(tokens[0].dtype)
    outputs, steps = [], []
    for index in range(count):
        q, k, v, decay, beta = (x[:, index] for x in tokens)
        state = state * decay.unsqueeze(-2)
        update = beta.unsqueeze(-1) * (v - (state * k.unsqueeze(-2)).sum(-1))
        state = state + update.unsqueeze(-1) * k.unsqueeze(-2)
        outputs.append((state * q.unsqueeze(-2)).sum(-1))
        steps.append(torch.cat([decay.expand_as(k), k, update], dim=-1))
    scatter_rows(records.steps[:, :, :count], slots, torch.stack(steps, dim=2))
    real = is_real(call.state_pool, slots).view(batch, 1).expand(shape).flatten()
    write_output(call, torch.stack(outputs, dim=1).flatten(0, 1), real)
