"""Seeded inputs for a generation step of a KDA layer, and their exact results."""

import dataclasses
import functools
from typing import Any

import torch

from trtllm_kimi.bench.comparison import Case
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_decode, kda_verify
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

SIZE = 128
TAPS = 4
# The keywords of `kda_decode`, or of `kda_verify` if they include records.
StepProblem = dict[str, Any]

_PER_TOKEN = ("q", "k", "v", "g", "beta", "output_gate")
_ROWS_IN_FLOAT64 = 16


@dataclasses.dataclass(frozen=True)
class StepShape:
    """A batch on one rank.

    Attributes:
        fused: With the convolution and the gated norm.
        verified: Tokens a request in a verify step that commits as many; 0 for decode.
    """

    heads: int
    batch: int
    fused: bool = True
    verified: int = 0
    state_dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return f"H{self.heads} B{self.batch}" + (f" Q{self.verified}" if self.verified else "")

    @property
    def bytes_moved(self) -> int:
        """States and windows in and out, and each token's bf16 inputs and output."""
        state = 2 * SIZE * SIZE * self.state_dtype.itemsize
        windows = 2 * 3 * SIZE * (TAPS - 1) * 2 * self.fused
        tokens = max(self.verified, 1) * ((5 + self.fused) * SIZE + 1) * 2
        return self.heads * self.batch * (state + windows + tokens)


def step_case(shape: StepShape) -> Case:
    """Return a case whose results are the output and the state pool."""
    make = functools.partial(make_step, shape)
    return Case(str(shape), make, exact_results, shape.bytes_moved, in_place=True)


def make_step(shape: StepShape, device: torch.device) -> StepProblem:
    """Draw slices of one packed projection, and pools whose slots are shuffled.

    Slot 0 is left out, because vLLM keeps it for padding.
    """
    generator = torch.Generator(device).manual_seed(0)
    randn = functools.partial(torch.randn, generator=generator, device=device)
    heads, batch, width = shape.heads, shape.batch, shape.heads * SIZE
    packed = randn(batch * max(shape.verified, 1), 5 * width + SIZE, dtype=torch.bfloat16)
    q, k, v, g, gate = packed[:, : 5 * width].unflatten(1, (5, heads, SIZE)).unbind(1)
    slots = 1 + torch.randperm(batch, generator=generator, device=device, dtype=torch.int32)
    problem = {"q": q, "k": k, "v": v, "g": g, "beta": packed[:, 5 * width : 5 * width + heads]}
    problem["state_pool"] = randn(batch + 1, heads, SIZE, SIZE, dtype=shape.state_dtype)
    step: StepProblem = problem | {"state_indices": slots, "A_log": 0.1 * randn(heads)}
    step |= {"dt_bias": randn(width) - 5, "lower_bound": -5.0}
    if shape.fused:
        step["conv_pool"] = randn(batch + 1, 3 * width, TAPS - 1, dtype=torch.bfloat16)
        step |= {"conv_weight": 0.5 * randn(3 * width, TAPS), "norm_weight": randn(SIZE)}
        step["output_gate"] = gate
    if shape.verified:
        records = DraftRecords.allocate(shape.verified, step["state_pool"], step.get("conv_pool"))
        for record in records:
            if record is not None:
                record.uniform_(0.5, 1, generator=generator)
        records.steps[..., SIZE:] -= 0.75  # Keys and updates; the decays stay positive.
        step |= {"records": records, "num_accepted": torch.full_like(slots, shape.verified)}
    return step


def run_step(problem: StepProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """Call the public op."""
    out = kda_verify(**problem) if "records" in problem else kda_decode(**problem)
    return out, problem["state_pool"]


def exact_results(problem: StepProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the reference in float64, a few requests at a time."""
    slots, states = problem["state_indices"], problem["state_pool"].to(torch.float32, copy=True)
    count, outputs = len(problem["q"]) // len(slots), []
    for start in range(0, len(slots), _ROWS_IN_FLOAT64):
        rows = slice(start, start + _ROWS_IN_FLOAT64)
        tokens, taken = slice(rows.start * count, rows.stop * count), slots[rows]
        part = problem | {"state_indices": torch.arange(len(taken), device=slots.device)}
        part |= {name: problem[name][tokens].double() for name in problem.keys() & _PER_TOKEN}
        for name in problem.keys() & {"state_pool", "conv_pool"}:
            part[name] = problem[name][taken].double()
        if "records" in problem:
            part["records"] = DraftRecords._make(x[taken].double() for x in problem["records"])
            part["num_accepted"] = problem["num_accepted"][rows]
        with force_tier(Tier.REFERENCE):
            out, advanced = run_step(part)
        states[taken] = advanced.float()
        outputs.append(out)
    return torch.cat(outputs), states
