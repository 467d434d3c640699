"""The three ops that the plugin can replace, beside TensorRT-LLM's own kernels."""

import importlib.util
import inspect
from types import ModuleType

import torch
import torch.nn.functional as F

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Call, Comparison, Contender, Traffic, each_tier
from trtllm_kimi.bench.delta_rule.prefill import contenders as kda_contenders
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.step.contenders import OURS
from trtllm_kimi.bench.delta_rule.step.problem import StepProblem, StepShape, step_case
from trtllm_kimi.bench.mla.decode import contenders as mla_contenders
from trtllm_kimi.bench.mla.decode import problem as mla_problem
from trtllm_kimi.ops.delta_rule.prefill.plan import CHUNK_SIZE, chunk_table

_HOST = "TensorRT-LLM"
_HEADS = (6, 12, 96)  # K3's on one rank: 16 or 8 tensor-parallel ranks, or data parallelism.


def benchmarks() -> list[Benchmark]:
    """Return a table for each of the plugin's settings. A ratio above 1 favours ours."""
    prompts = ((8192,), (1024,) * 8, (300, 77))
    contexts = ((32768,), (4096,) * 32)
    ratios = [("hopper", _HOST), ("triton", _HOST)]
    return [
        Comparison(
            "kda-prefill",
            "TRTLLM_KIMI_KDA_PREFILL",
            [
                kda_problem.kda_case(kda_problem.Shape(heads, lengths), kda_problem.SLOW)
                for heads in _HEADS
                for lengths in prompts
            ],
            [*each_tier(kda_contenders.ours_with_plan), Contender(_HOST, _host_prefill)],
            tolerance=0.02,
            ratios=ratios,
        ),
        Comparison(
            "kda-decode",
            "TRTLLM_KIMI_KDA_DECODE",
            [step_case(StepShape(heads, batch)) for heads in _HEADS for batch in (1, 32)],
            [*OURS, Contender(_HOST, _host_decode)],
            tolerance=0.02,
            ratios=ratios,
        ),
        Comparison(
            "mla-decode",
            "TRTLLM_KIMI_MLA_DECODE, FP8 cache",
            [mla_problem.mla_case(mla_problem.Shape(h, rows)) for h in _HEADS for rows in contexts],
            [*each_tier(mla_contenders.ours), Contender(_HOST, _host_mla)],
            tolerance=0.04,  # PrimTS rounds probabilities to FP8; this is upstream's own limit.
            ratios=ratios,
            traffic=Traffic.READ,
        ),
    ]


def _peers() -> ModuleType:
    if importlib.util.find_spec("tensorrt_llm") is None:
        raise ImportError("tensorrt_llm is not installed")
    return importlib.import_module("trtllm_kimi_plugin.peers")


def _host_prefill(problem: kda_problem.KdaProblem) -> Call:
    """The host normalises q and k in a pass before this one, which is left untimed."""
    prefill = _peers().native_kda_dispatch("prefill").prefill_chunk_kda
    inputs, lengths, states = problem.inputs, problem.lengths, problem.states
    cu_seqlens = problem.cu_seqlens(torch.int64)
    hints = {
        "chunk_indices": torch.from_numpy(chunk_table(lengths)).to(cu_seqlens),
        "varlen_is_aligned": all(length % CHUNK_SIZE == 0 for length in lengths),
        "single_sequence_length": lengths[0] if len(lengths) == 1 else None,
        "cu_seqlens_cpu": cu_seqlens.cpu(),
        "max_seqlen": max(lengths),
    }
    taken = inspect.signature(prefill).parameters  # Each revision takes some of them.
    q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (inputs.q, inputs.k))
    tokens = {"q": q, "k": k, "v": inputs.v, "g": inputs.g, "beta": inputs.beta.float()}
    keywords = {
        **{name: tensor[None] for name, tensor in tokens.items()},
        **{name: getattr(inputs, name) for name in ("A_log", "dt_bias", "scale", "lower_bound")},
        **{name: hint for name, hint in hints.items() if name in taken},
        "initial_state": None,
        "safe_gate": True,
        "cu_seqlens": cu_seqlens,
        "state_pool": states,
        "state_indices": torch.arange(len(states), dtype=torch.int32, device=states.device),
    }
    return lambda: (prefill(**keywords)[0], states)


def _host_decode(problem: StepProblem) -> Call:
    decode = _peers().native_kda_dispatch("decode").decode_kda
    q, states = problem["q"], problem["state_pool"]
    keywords = {name: problem[name] for name in ("A_log", "dt_bias", "lower_bound")}
    sections = zip(
        "qkv", problem["conv_weight"].chunk(3), problem["conv_pool"].chunk(3, 1), strict=True
    )
    for name, weight, windows in sections:
        keywords[f"x_{name}"], keywords[f"cs_{name}"] = problem[name][None], windows
        keywords[f"w_{name}_t"], keywords[f"bias_{name}"] = (
            weight.t().to(q.dtype).contiguous(),
            None,
        )
    keywords |= {
        "g": problem["g"][None],
        "beta": problem["beta"][None],
        "state": states,
        "ssm_state_indices": problem["state_indices"],
        "scale": q.shape[2] ** -0.5,
        "onorm_g": problem["output_gate"][None],
        "onorm_weight": problem["norm_weight"],
        "onorm_eps": 1e-5,
        "out": q.new_empty(q[:, None].shape),
        "use_beta_sigmoid_in_kernel": True,
        "verbose": False,
        "update_conv_cache": True,
    }
    return lambda: (decode(**keywords), states)


def _host_mla(problem: mla_problem.MlaProblem) -> Call:
    decode = _peers().prims_ts_mla_decode(*problem[:4], mla_problem.SOFTMAX_SCALE)
    return lambda: (decode(),)
