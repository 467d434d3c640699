"""A generation step, ours and the peers', on a `StepProblem`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from trtllm_kimi.bench import peers
from trtllm_kimi.bench.comparison import Call, Contender, each_tier
from trtllm_kimi.bench.delta_rule.step.problem import SIZE, StepProblem, run_step
from trtllm_kimi.ops.delta_rule.conv.reference import convolve
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

_EPSILON = 1e-5


def _sequential(problem: StepProblem) -> Call:
    def call() -> tuple[torch.Tensor, torch.Tensor]:
        with force_tier(Tier.REFERENCE):
            return run_step(problem)

    return call


def _packed_qkv(problem: StepProblem) -> torch.Tensor:
    return torch.cat([problem[name].flatten(1) for name in "qkv"], dim=1)


def _fla_recurrence(problem: StepProblem) -> Call:
    """On contiguous copies, made untimed: FLA's kernel takes no strides."""
    recur = peers.fla("ops.kda.fused_recurrent").fused_recurrent_kda_fwd
    tokens = [problem[name].unsqueeze(1).contiguous() for name in ("q", "k", "v", "g", "beta")]
    keywords: dict[str, Any] = {name: problem[name] for name in ("A_log", "dt_bias", "lower_bound")}
    return lambda: recur(
        *tokens,
        **keywords,
        initial_state=problem["state_pool"],
        ssm_state_indices=problem["state_indices"],
        state_v_first=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )


def _fla_three_kernels(problem: StepProblem) -> Call:
    """FLA's convolution, recurrence and norm, and nothing else.

    This flatters it. Its convolution takes no slots and its recurrence no strides, so a real
    caller also gathers and scatters the windows, and unpacks q, k and v. Here that is untimed.
    """
    update = peers.fla("modules.causal_conv1d").causal_conv1d_update
    norm = peers.fla("modules.norm.fused_norm_gate").rms_norm_gated
    x, weight = _packed_qkv(problem), problem["conv_weight"]
    windows = problem["conv_pool"][problem["state_indices"]]
    convolved = convolve(torch.cat([windows, x.unsqueeze(2)], dim=2), weight).to(x.dtype)
    q, k, v = convolved.view(len(x), 3, -1, SIZE).unbind(1)
    recurrence = _fla_recurrence(problem | {"q": q, "k": k, "v": v})
    cache, gate = F.pad(windows, (1, 0)), problem["output_gate"].unsqueeze(1).contiguous()

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        update(x, cache, weight=weight, activation="silu")
        out, states = recurrence()
        return norm(out, gate, problem["norm_weight"], None, "sigmoid", eps=_EPSILON), states

    return call


def _vllm_fused(problem: StepProblem) -> Call:
    """In vLLM's default window layout, with channels innermost."""
    decode = peers.vllm_ops("_C_stable_libtorch", "_C").fused_kda_decode
    weight = problem["conv_weight"].unflatten(0, (3, -1)).mT.contiguous()
    windows = problem["conv_pool"].mT.contiguous().mT
    g, beta = (problem[name][None].contiguous() for name in ("g", "beta"))
    out, gate = torch.empty_like(g), problem["output_gate"].contiguous()
    parameters = [problem[name] for name in ("A_log", "dt_bias", "state_indices", "state_pool")]
    arguments = (_packed_qkv(problem), weight, None, windows, g, beta, *parameters, out)

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        decode(*arguments, problem["lower_bound"], gate, problem["norm_weight"], _EPSILON)
        return out, problem["state_pool"]

    return call


OURS = each_tier(lambda problem: functools.partial(run_step, problem))
SEQUENTIAL = Contender("sequential", _sequential)
FLA = Contender("FLA", _fla_recurrence)
FLA_THREE_KERNELS = Contender("FLA x3", _fla_three_kernels)
VLLM_FUSED = Contender("vLLM", _vllm_fused)
