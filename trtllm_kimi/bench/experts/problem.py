"""One rank's experts, steps for them, and the least time that a step can take."""

import functools
import math
from typing import NamedTuple

import torch

from trtllm_kimi.bench import timing
from trtllm_kimi.ops import Mxfp4Experts
from trtllm_kimi.ops.experts.call import ExpertsCall
from trtllm_kimi.ops.experts.reference import weighted_sum

BETA, LINEAR_BETA = 4.0, 25.0


class Layer(NamedTuple):
    """The first rank's share of a layer whose experts are spread over `ranks`."""

    name: str
    experts: int
    width: int
    top_k: int = 16
    ranks: int = 1
    hidden: int = 3584

    def checkpoint(self, device: torch.device) -> list[torch.Tensor]:
        """Return `Mxfp4Experts.pack`'s arguments. Unit inputs give gates of about 2."""
        generator = torch.Generator(device).manual_seed(0)
        draw = functools.partial(
            torch.randint, generator=generator, device=device, dtype=torch.uint8
        )
        tensors = []
        for rows, columns in (*[(self.width, self.hidden)] * 2, (self.hidden, self.width)):
            middle = 126 - round(math.log2(columns) / 2)
            tensors.append(draw(0, 256, (self.experts, rows, columns // 2)))
            tensors.append(draw(middle - 2, middle + 2, (self.experts, rows, columns // 32)))
        return tensors

    def expert_map(self, device: torch.device) -> torch.Tensor | None:
        ids = torch.arange(self.experts * self.ranks, dtype=torch.int32, device=device)
        return None if self.ranks == 1 else torch.where(ids < self.experts, ids, -1)


class Step(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def draw_step(layer: Layer, tokens: int, routing: str, seed: int, device: torch.device) -> Step:
    """Draw distinct experts for each token. The first token has one of this rank's.

    Args:
        routing: "uniform"; "zipf", in which the nth most popular expert has a weight of 1 / n; or
            "hot", which is uniform but for one expert that takes every token.
    """
    generator = torch.Generator(device).manual_seed(seed)
    count = layer.experts * layer.ranks
    order = torch.randperm(count, generator=generator, device=device)
    popularity = 1 / (1.0 + order) if routing == "zipf" else torch.ones(count, device=device)
    scores = popularity / torch.empty(tokens, count, device=device).exponential_(
        generator=generator
    )
    scores[: tokens if routing == "hot" else 1, order[: layer.experts].argmin()] = math.inf
    ids = scores.topk(layer.top_k).indices.int()
    weights = torch.rand(ids.shape, generator=generator, device=device).softmax(1)
    x = torch.randn(tokens, layer.hidden, generator=generator, device=device, dtype=torch.bfloat16)
    return Step(x, ids, weights)


def exact_rows(experts: Mxfp4Experts, step: Step, rows: torch.Tensor) -> torch.Tensor:
    """Return some tokens' results in float64."""
    x, ids, weights = (tensor[rows] for tensor in step)
    return weighted_sum(
        ExpertsCall(x, experts, ids, weights, None, "situ", BETA, LINEAR_BETA, False, x)
    )


def bytes_read(experts: Mxfp4Experts, step: Step) -> int:
    """Return the bytes of the chosen experts and of the tokens."""
    chosen = step.ids[step.ids < experts.num_experts].unique().numel()
    return chosen * 3 * experts.hidden_size * experts.intermediate_size * 17 // 32 + step.x.nbytes


def floor_microseconds(experts: Mxfp4Experts, step: Step) -> float:
    """Return the time of that read, or of the products at the rate of a large bf16 one."""
    pairs = int((step.ids < experts.num_experts).sum())
    operations = 6 * pairs * experts.hidden_size * experts.intermediate_size
    reading = bytes_read(experts, step) / timing.bandwidth(experts.device, read_only=True)
    return max(reading, operations / _product_rate(experts.device))


@functools.cache
def _product_rate(device: torch.device) -> float:
    size = 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=torch.bfloat16)
    product = functools.partial(torch.mm, a, b.T, out=out)
    return 2 * size**3 / timing.graph_microseconds([product], 2**30)
