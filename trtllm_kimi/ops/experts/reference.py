"""The specification of `routed_experts`: one expert at a time, in float64."""

import torch
from torch.nn.functional import silu

from trtllm_kimi.ops.experts.call import ExpertsCall
from trtllm_kimi.ops.experts.weights import unpack_expert


def situ(gate: torch.Tensor, up: torch.Tensor, beta: float, linear_beta: float) -> torch.Tensor:
    """K3's activation: SwiGLU, with both factors bounded softly."""
    bounded_gate = beta * torch.tanh(gate / beta) * torch.sigmoid(gate)
    return bounded_gate * (linear_beta * torch.tanh(up / linear_beta))


def run(call: ExpertsCall) -> None:
    call.out.copy_(weighted_sum(call))


def weighted_sum(call: ExpertsCall) -> torch.Tensor:
    """Return the op's result before it is rounded. This reads the ids back to the host."""
    ids = call.local_ids()
    total = torch.zeros_like(call.x, dtype=torch.float64)
    for expert in ids[ids < call.experts.num_experts].unique().tolist():
        w1, w3, w2 = unpack_expert(call.experts, expert)
        chosen = ids == expert
        tokens = chosen.any(1).nonzero()[:, 0]
        weights = torch.where(chosen[tokens], call.expert_weights[tokens].double(), 0).sum(1)
        x = call.x[tokens].double()
        gate, up = x @ w1.T, x @ w3.T
        if call.activation == "situ":
            inner = situ(gate, up, call.situ_beta, call.situ_linear_beta)
        else:
            inner = silu(gate) * up
        total[tokens] += weights[:, None] * (inner @ w2.T)
    return total
