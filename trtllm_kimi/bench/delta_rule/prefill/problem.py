"""Seeded inputs for KDA over packed sequences, and their exact results."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import torch

from trtllm_kimi.bench.comparison import Case
from trtllm_kimi.ops.delta_rule.inputs import Activated, KdaInputs, activate

# Exact while a chunk's decay fits float64 both ways from its middle: down to -22 a token.
_CHUNK = 64
# Tokens held in float64 at a time.
_SEGMENT = 1024


@dataclasses.dataclass(frozen=True)
class Regime:
    """How the inputs are distributed.

    Attributes:
        bias: `dt_bias` of a head's first and last channel, which sets their rates of decay.
        noise: The standard deviation of the raw gate.
        key_cosine: The mean cosine between a head's keys.
        beta_logit: The raw beta of every token, or None for a standard normal.
        beta: If given, every token has this very beta, in float32, and no sigmoid is applied.
        flipping: Each value is the negative of the one before.
    """

    bias: tuple[float, float]
    noise: float = 0.1
    lower_bound: float | None = -5.0
    key_cosine: float = 0.0
    beta_logit: float | None = None
    beta: float | None = None
    flipping: bool = False


FAST = Regime((0.0, 0.0), noise=1.0)  # a log decay of about -2.5 a token
SLOW = Regime((-10.0, -4.0))  # -2e-4 to -0.09
VERY_SLOW = Regime((-11.5, -11.5))  # -5e-5
PARALLEL_KEYS = dataclasses.replace(SLOW, key_cosine=0.9, beta_logit=2.2)  # beta is 0.9
ONE_KEY = dataclasses.replace(PARALLEL_KEYS, key_cosine=1.0)
SOFTPLUS = Regime((-10.0, 12.0), noise=1.0, lower_bound=None)  # -5e-5 to -12


@dataclasses.dataclass(frozen=True)
class Shape:
    """A batch of sequences, on one rank."""

    heads: int
    lengths: tuple[int, ...]
    head_size: int = 128

    def __str__(self) -> str:
        rows, size = len(self.lengths), "" if self.head_size == 128 else f" D{self.head_size}"
        if len(set(self.lengths)) > 1:
            return f"H{self.heads}{size} {sum(self.lengths)} in {rows}"
        return f"H{self.heads}{size} {f'{rows}x' if rows > 1 else ''}{self.lengths[0]}"

    @property
    def bytes_moved(self) -> int:
        """q, k, v, g, beta and the output in bf16, and each fp32 state in and out."""
        tokens = sum(self.lengths) * (5 * self.head_size + 1) * 2
        return self.heads * (tokens + len(self.lengths) * 2 * self.head_size**2 * 4)


class KdaProblem(NamedTuple):
    """Raw contiguous inputs. Sequence n starts from `states[n]`, which is `[H, V, K]`."""

    inputs: KdaInputs
    states: torch.Tensor
    lengths: tuple[int, ...]

    def cu_seqlens(self, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Return one tensor for all copies of a problem: FLA plans anew for each that it sees."""
        return _offsets(self.lengths, dtype, self.states.device)


def kda_case(shape: Shape, regime: Regime, name: str | None = None) -> Case:
    """Return a case whose results are the output and the final states."""
    make = functools.partial(make_problem, shape, regime)
    return Case(name or str(shape), make, exact_results, shape.bytes_moved)


def make_problem(
    shape: Shape, regime: Regime, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> KdaProblem:
    """Draw the inputs, the same ones on every call."""
    generator = torch.Generator(device).manual_seed(0)
    randn = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
    tokens, heads, size = sum(shape.lengths), shape.heads, shape.head_size
    q, k, v, g = (randn(tokens, heads, size) for _ in range(4))
    beta = randn(tokens, heads)
    g *= regime.noise
    if regime.key_cosine:
        k = regime.key_cosine**0.5 * randn(heads, size) + (1 - regime.key_cosine) ** 0.5 * k
    if regime.beta_logit is not None:
        beta.fill_(regime.beta_logit)
    if regime.flipping:
        v = v[0] * (1 - 2 * (torch.arange(tokens, device=device) % 2))[:, None, None]
    A_log = torch.zeros(heads, device=device)
    dt_bias = torch.linspace(*regime.bias, size, device=device).repeat(heads)
    inputs = KdaInputs(q, k, v, g, beta, A_log, dt_bias, regime.lower_bound, size**-0.5, True, True)
    if regime.beta is not None:
        ready = torch.full_like(beta, regime.beta, dtype=torch.float32)
        inputs = inputs._replace(beta=ready, use_beta_sigmoid=False)
    states = 0.1 * randn(len(shape.lengths), heads, size, size, dtype=torch.float32)
    return KdaProblem(inputs, states, shape.lengths)


def exact_results(problem: KdaProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the recurrence's output and final states in float64.

    The op's reference steps token by token, which takes a minute over the benchmark's shapes.
    This solves each chunk at once; a test holds the two together.
    """
    inputs = problem.inputs
    out = torch.empty_like(inputs.v, dtype=torch.float64)
    states = problem.states.to(torch.float64, copy=True)
    bounds = itertools.pairwise(problem.cu_seqlens().tolist())
    for state, (first, last) in zip(states, bounds, strict=True):
        for start in range(first, last, _SEGMENT):
            span = slice(start, min(start + _SEGMENT, last))
            raw = {name: getattr(inputs, name)[span].double() for name in inputs._fields[:5]}
            out[span] = _advance(state, activate(inputs._replace(**raw)))
    return out, states


@functools.cache
def _offsets(lengths: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def _advance(state: torch.Tensor, tokens: Activated) -> torch.Tensor:
    """Take `state` [H, V, K] through the tokens in place, and return their outputs."""
    q, k, v, log_decay, beta = (
        _in_chunks(x) for x in (*tokens[:3], tokens.decay.log(), tokens.beta[..., None])
    )
    decayed = log_decay.cumsum(-2)
    whole = decayed[..., -1:, :]
    later, earlier = (decayed - whole / 2).exp(), (whole / 2 - decayed).exp()
    sources = (k * earlier).mT
    reads, overlaps = ((q * later) @ sources).tril(), ((beta * k * later) @ sources).tril(-1)
    # What token t writes is beta (v - S k), where S holds the chunk's earlier writes too.
    sides = beta * torch.cat([v, k * decayed.exp()], -1)
    solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
    values, keys = solved.split([v.shape[-1], k.shape[-1]], -1)
    queries, remaining, kept = q * decayed.exp(), k * (whole - decayed).exp(), whole.exp()
    outputs = []
    for chunk in range(len(q)):
        writes = torch.baddbmm(values[chunk], keys[chunk], state.mT, alpha=-1)
        outputs.append(torch.baddbmm(reads[chunk] @ writes, queries[chunk], state.mT))
        state.mul_(kept[chunk]).baddbmm_(writes.mT, remaining[chunk])
    return torch.cat(outputs, 1).transpose(0, 1)[: len(tokens.v)]


def _in_chunks(tensor: torch.Tensor) -> torch.Tensor:
    """Turn `[T, H, D]` into `[chunks, H, 64, D]`. A token of zeros changes no state."""
    padded = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, -len(tensor) % _CHUNK))
    return padded.unflatten(0, (-1, _CHUNK)).transpose(1, 2).contiguous()
