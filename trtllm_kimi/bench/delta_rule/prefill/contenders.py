"""KDA prefill, ours and the peers', on a `KdaProblem`. Each call gives the output and states."""

import importlib
from typing import Any

import torch

from trtllm_kimi.bench import peers
from trtllm_kimi.bench.comparison import Call, Contender, Unavailable
from trtllm_kimi.bench.delta_rule.prefill.problem import KdaProblem
from trtllm_kimi.ops.delta_rule.inputs import activate
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill

_PREAMBLE_FLAGS = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")


def our_rows(problem: KdaProblem) -> dict[str, Any]:
    """Return the index arguments with which every row resumes from its own slot."""
    rows, device = len(problem.states), problem.states.device
    return {
        "state_indices": torch.arange(rows, dtype=torch.int32, device=device),
        "cu_seqlens": problem.cu_seqlens(),
        "has_initial_states": torch.ones(rows, dtype=torch.bool, device=device),
    }


def our_keywords(problem: KdaProblem) -> dict[str, Any]:
    """Return all of `kda_prefill`'s arguments but the per-token ones, with no plan."""
    return our_rows(problem) | _preamble(problem) | {"state_pool": problem.states}


def ours(problem: KdaProblem, **extra: Any) -> Call:
    """The public op, allocating its output."""
    tokens, keywords = problem.inputs[:5], our_keywords(problem) | extra
    return lambda: (kda_prefill(*tokens, **keywords), problem.states)


def ours_with_plan(problem: KdaProblem) -> Call:
    """As a layer calls it, with the step's plan."""
    return ours(problem, plan=KdaPrefillPlan.build(problem.lengths, problem.states.device))


def ours_with_snapshots(problem: KdaProblem, count: int) -> Call:
    """On one sequence, with evenly spaced snapshots. The last stands for the final state."""
    [length], device = problem.lengths, problem.states.device
    pool = problem.states.repeat(count + 1, 1, 1, 1)
    slots = torch.arange(1, count + 1, device=device)[None]
    snapshots = {"snapshot_positions": slots * length // count, "snapshot_indices": slots}
    call = ours(problem, state_pool=pool, **snapshots)
    return lambda: (call()[0], pool[-1:])


def ours_preactivated(problem: KdaProblem) -> Call:
    """With the preamble done beforehand, untimed. The log decay is fp32, as FLA's callers pass."""
    raw = problem.inputs
    q, k, _, decay, beta = activate(raw._replace(scale=1.0))
    dtype = raw.v.dtype
    inputs = raw._replace(q=q.to(dtype), k=k.to(dtype), g=decay.log(), beta=beta.to(dtype))
    return ours(problem._replace(inputs=inputs), **dict.fromkeys(_PREAMBLE_FLAGS, False))


def fla_keywords(problem: KdaProblem) -> dict[str, Any]:
    """Return all of `chunk_kda`'s arguments but the per-token ones."""
    return {
        **_preamble(problem),
        "safe_gate": problem.inputs.lower_bound is not None,
        "initial_state": problem.states,
        "output_final_state": True,
        "state_v_first": True,
        "cu_seqlens": problem.cu_seqlens(torch.int64),
    }


def _preamble(problem: KdaProblem) -> dict[str, Any]:
    inputs = problem.inputs
    flags = dict(zip(_PREAMBLE_FLAGS, (True, True, inputs.use_beta_sigmoid), strict=True))
    return flags | {name: getattr(inputs, name) for name in ("A_log", "dt_bias", "lower_bound")}


def _fla(problem: KdaProblem) -> Call:
    chunk_kda, keywords = peers.fla("ops.kda").chunk_kda, fla_keywords(problem)
    tokens = [tensor[None] for tensor in problem.inputs[:5]]
    return lambda: chunk_kda(*tokens, **keywords)


def _flash_kda(problem: KdaProblem) -> Call:
    if not problem.inputs.use_beta_sigmoid:
        raise Unavailable("it takes only a raw beta")
    ops, inputs, states = peers.vllm_ops("_flashkda_C"), problem.inputs, problem.states
    assert inputs.dt_bias is not None
    tokens = [tensor[None] for tensor in inputs[:5]]
    count, heads, _ = inputs.v.shape
    size = ops.get_workspace_size(count, heads, len(states))
    workspace = torch.empty(size, dtype=torch.uint8, device=states.device)
    out, final = torch.empty_like(tokens[2]), torch.empty_like(states)
    gate = inputs.A_log, inputs.dt_bias.view(heads, -1), inputs.lower_bound
    cu_seqlens = problem.cu_seqlens()

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        ops.fwd(*tokens, inputs.scale, out, workspace, *gate, cu_seqlens, states, final)
        return out, final

    return call


def _cudnn(problem: KdaProblem) -> Call:
    attend = importlib.import_module("cudnn.linear_attention").kimi_delta_attention
    inputs = problem.inputs
    assert inputs.dt_bias is not None
    # Its Hopper kernel reads an fp32 gate and beta. Converting them here leaves that pass untimed.
    tokens = (*inputs[:3], inputs.g.float(), inputs.beta.float())
    keywords = {
        "initial_state": problem.states,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": inputs.use_beta_sigmoid,
        "safe_gate": True,
        "gate_lower_bound": inputs.lower_bound,
        "a_log": inputs.A_log,
        "dt_bias": inputs.dt_bias.view(inputs.v.shape[1:]),
    }
    cu_seqlens = problem.cu_seqlens()
    return lambda: attend(*tokens, cu_seqlens, **keywords)


def _flash_kda_with_k3_gate(problem: KdaProblem) -> Call:
    return _flash_kda(problem._replace(inputs=problem.inputs._replace(lower_bound=-5.0)))


FLA = Contender("FLA", _fla)
FLASH_KDA = Contender("FlashKDA", _flash_kda)
# It has no softplus gate.
FLASH_KDA_BOUNDED = Contender("FlashKDA, K3's gate", _flash_kda_with_k3_gate, is_yardstick=True)
CUDNN = Contender("cuDNN", _cudnn)
