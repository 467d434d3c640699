"""What an eager call of each tuned op costs the host, at a rank's share of K3's heads."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Benchmark, Measurement, Options, Row
from trtllm_kimi.bench.delta_rule.step.problem import StepShape, make_step
from trtllm_kimi.bench.mla.decode.problem import SOFTMAX_SCALE, Shape, make_problem
from trtllm_kimi.ops import KdaPrefillPlan, kda_decode, kda_prefill, kda_verify
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.mla_decode import mla_decode, workspace_size
from trtllm_kimi.ops.runtime.tiers import force_tier, record_tiers

_HEADS, _BATCH = 12, 8
# More than the calls that one timing makes.
_PLACES = 512
Keywords = dict[str, Any]


def benchmarks() -> list[Benchmark]:
    """Return the suite's table."""
    return [Measurement("eager", "µs of host time an eager call", _measure, _warm_up)]


@functools.cache
def calls(device: torch.device) -> dict[str, tuple[Callable[..., object], Keywords]]:
    """Return each row's op and arguments."""
    mla = make_problem(Shape(_HEADS, (1024,) * _BATCH), FP8, device)._asdict()
    mla["workspace"] = torch.empty(workspace_size(device), dtype=torch.uint8, device=device)
    plan = KdaPrefillPlan.build([512], device)
    return {
        "prefill, 512 tokens": (kda_prefill, _prefill(512, device)),
        "prefill, 512 tokens, with a plan": (kda_prefill, _prefill(512, device) | {"plan": plan}),
        "prefill, 8192 tokens": (kda_prefill, _prefill(8192, device)),
        "prefill, 8192 tokens, fused": (kda_prefill, _prefill(8192, device, fused=True)),
        "decode, fused": (kda_decode, make_step(StepShape(_HEADS, _BATCH), device)),
        "verify, fused": (kda_verify, make_step(StepShape(_HEADS, _BATCH, verified=4), device)),
        "MLA decode": (mla_decode, mla | {"bmm1_scale": SOFTMAX_SCALE}),
    }


def _prefill(tokens: int, device: torch.device, fused: bool = False) -> Keywords:
    step = make_step(StepShape(_HEADS, 1, fused), device)
    for name in step.keys() & {"q", "k", "v", "g", "beta", "output_gate"}:
        step[name] = step[name].repeat_interleave(tokens, dim=0)
    bounds = torch.tensor([0, tokens], dtype=torch.int32, device=device)
    return step | {"cu_seqlens": bounds, "has_initial_states": bounds[1:] > 0}


def _warm_up(options: Options) -> None:
    for op, keywords in calls(options.device).values():
        op(**keywords)


def _measure(options: Options) -> list[Row]:
    return [{"call": name, **_times(*call)} for name, call in calls(options.device).items()]


def _times(op: Callable[..., object], keywords: Keywords) -> Row:
    """Time a later step, a step's later layers, and the first layer to meet a new shape."""
    moved = "seq_lens" if "seq_lens" in keywords else "state_indices"
    elsewhere = itertools.cycle(
        [keywords | {moved: keywords[moved].clone()} for _ in range(_PLACES)]
    )

    def unremembered() -> None:
        with force_tier(None):
            op(**keywords)

    with record_tiers() as taken:
        op(**keywords)
    return {
        "kernel": ", ".join(taken[op.__name__]),
        "repeated": timing.host_microseconds(lambda: op(**keywords)),
        "at new addresses": timing.host_microseconds(lambda: op(**next(elsewhere))),
        "first of its shape": timing.host_microseconds(unremembered),
    }
