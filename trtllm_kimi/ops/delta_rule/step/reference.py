"""The specification of `kda_decode`: its three stages in turn, with no rounding between them."""

import torch

from trtllm_kimi.ops.delta_rule.conv import reference as conv
from trtllm_kimi.ops.delta_rule.inputs import activate, delta_rule_step
from trtllm_kimi.ops.delta_rule.norm.reference import gated_rms_norm
from trtllm_kimi.ops.delta_rule.pool_rows import gather_rows, is_real, scatter_rows, where_rows
from trtllm_kimi.ops.delta_rule.stages import pack_channels, with_channels
from trtllm_kimi.ops.delta_rule.step.call import StepCall


def run(call: StepCall) -> None:
    """Compute the call in float32, or in float64 for float64 inputs."""
    inputs, slots = call.inputs, call.state_indices
    if call.conv_weight is not None and call.conv_pool is not None:
        convolved = conv.step(pack_channels(inputs), call.conv_weight, call.conv_pool, slots)
        inputs = with_channels(inputs, convolved)
    token = activate(inputs)
    out, state = delta_rule_step(gather_rows(call.state_pool, slots).to(token.v.dtype), token)
    scatter_rows(call.state_pool, slots, state)
    write_output(call, out, is_real(call.state_pool, slots))


def write_output(call: StepCall, out: torch.Tensor, real_tokens: torch.Tensor) -> None:
    """Apply the norm, if the call has one, and store the result with zeros for padding."""
    if call.output_gate is not None and call.norm_weight is not None:
        out = gated_rms_norm(
            out, call.output_gate, call.norm_weight, call.norm_eps, call.gate_activation
        )
    call.out.copy_(where_rows(real_tokens, out, 0.0))
