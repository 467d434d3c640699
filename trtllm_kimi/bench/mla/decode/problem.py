"""Seeded inputs for MLA decode over shuffled pages, and their exact result."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import torch

from trtllm_kimi.bench.comparison import Case
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROW_DIM

SOFTMAX_SCALE = 192**-0.5


@dataclasses.dataclass(frozen=True)
class Shape:
    """A generation step, on one rank. `query_tokens` is a tuple if the requests differ."""

    heads: int
    lengths: tuple[int, ...]
    query_tokens: int | tuple[int, ...] = 1
    tokens_per_block: int = 64

    @property
    def chains(self) -> tuple[int, ...]:
        """Each request's query tokens."""
        tokens = self.query_tokens
        return (tokens,) * len(self.lengths) if isinstance(tokens, int) else tokens

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        contexts = f"x{longest}" if shortest == longest else f" of {shortest}-{longest}"
        ends = "-".join(map(str, sorted({min(self.chains), max(self.chains)})))
        chain = f" Q{ends}" if ends != "1" else ""
        page = f" P{self.tokens_per_block}" if self.tokens_per_block != 64 else ""
        return f"H{self.heads}{chain}{page} {len(self.lengths)}{contexts}"

    def bytes_moved(self, dtype: torch.dtype) -> int:
        """Each cached row and query once, and the bf16 output."""
        queries = sum(self.chains) * self.heads
        return (sum(self.lengths) + queries) * ROW_DIM * dtype.itemsize + queries * LATENT_DIM * 2


class MlaProblem(NamedTuple):
    """`mla_decode`'s arguments, with `q` as `[B, Q, H, 576]` unless there is `cu_seqlens`."""

    q: torch.Tensor
    kv_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    cu_seqlens: torch.Tensor | None = None
    max_query_len: int | None = None


def mla_case(shape: Shape, dtype: torch.dtype = FP8) -> Case:
    """Return a case whose result is the attention output."""
    make = functools.partial(make_problem, shape, dtype)
    return Case(str(shape), make, _exact_result, shape.bytes_moved(dtype))


def make_problem(shape: Shape, dtype: torch.dtype, device: torch.device) -> MlaProblem:
    """Draw standard normal queries and rows, the same ones on every call."""
    generator = torch.Generator(device).manual_seed(0)
    randn = functools.partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    pages = [-(-length // shape.tokens_per_block) for length in shape.lengths]
    q = randn(sum(shape.chains), shape.heads, ROW_DIM).to(dtype)
    kv_cache = randn(sum(pages), shape.tokens_per_block, ROW_DIM).to(dtype)
    order = torch.randperm(sum(pages), generator=generator, device=device, dtype=torch.int32)
    block_table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
    seq_lens = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
    if isinstance(shape.query_tokens, int):
        return MlaProblem(q.unflatten(0, (len(pages), -1)), kv_cache, block_table, seq_lens)
    cu_seqlens = seq_lens.new_tensor([0, *itertools.accumulate(shape.chains)])
    return MlaProblem(q, kv_cache, block_table, seq_lens, cu_seqlens, max(shape.chains))


def _exact_result(problem: MlaProblem) -> tuple[torch.Tensor]:
    """Request by request, since the reference would charge each for the longest of the batch."""
    q, kv_cache, block_table, seq_lens, cu_seqlens, _ = problem
    chains = q.unbind() if cu_seqlens is None else q.split(cu_seqlens.diff().tolist())
    results = []
    for chain, pages, length in zip(chains, block_table, seq_lens.split(1), strict=True):
        table = pages[None, : -(-int(length) // kv_cache.shape[1])]
        request = chain[None], kv_cache, table, length
        results.append(mla_decode_reference(*request, SOFTMAX_SCALE, dtype=torch.float64)[0])
    return (torch.cat(results).view(*q.shape[:-1], LATENT_DIM),)
