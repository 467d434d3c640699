"""Seeded inputs for MLA decode over shuffled pages, and their exact result."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from trtllm_kimi.bench.comparison import Case
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROW_DIM

SOFTMAX_SCALE = 192**-0.5


@dataclasses.dataclass(frozen=True)
class Shape:
    """A generation step, on one rank."""

    heads: int
    lengths: tuple[int, ...]
    query_tokens: int = 1
    tokens_per_block: int = 64

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        contexts = f"x{longest}" if shortest == longest else f" of {shortest}-{longest}"
        chain = f" Q{self.query_tokens}" if self.query_tokens > 1 else ""
        page = f" P{self.tokens_per_block}" if self.tokens_per_block != 64 else ""
        return f"H{self.heads}{chain}{page} {len(self.lengths)}{contexts}"

    def bytes_moved(self, dtype: torch.dtype) -> int:
        """Each cached row and query once, and the bf16 output."""
        queries = len(self.lengths) * self.query_tokens * self.heads
        return (sum(self.lengths) + queries) * ROW_DIM * dtype.itemsize + queries * LATENT_DIM * 2


class MlaProblem(NamedTuple):
    """`mla_decode`'s positional arguments, with `q` as `[B, Q, H, 576]`."""

    q: torch.Tensor
    kv_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor


def mla_case(shape: Shape, dtype: torch.dtype = FP8) -> Case:
    """Return a case whose result is the attention output."""
    make = functools.partial(make_problem, shape, dtype)
    return Case(str(shape), make, _exact_result, shape.bytes_moved(dtype))


def make_problem(shape: Shape, dtype: torch.dtype, device: torch.device) -> MlaProblem:
    """Draw standard normal queries and rows, the same ones on every call."""
    generator = torch.Generator(device).manual_seed(0)
    randn = functools.partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    pages = [-(-length // shape.tokens_per_block) for length in shape.lengths]
    q = randn(len(pages), shape.query_tokens, shape.heads, ROW_DIM).to(dtype)
    kv_cache = randn(sum(pages), shape.tokens_per_block, ROW_DIM).to(dtype)
    order = torch.randperm(sum(pages), generator=generator, device=device, dtype=torch.int32)
    block_table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
    seq_lens = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
    return MlaProblem(q, kv_cache, block_table, seq_lens)


def _exact_result(problem: MlaProblem) -> tuple[torch.Tensor]:
    return (mla_decode_reference(*problem, SOFTMAX_SCALE, dtype=torch.float64),)
