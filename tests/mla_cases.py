"""Paged MLA inputs in which everything that must not be read is poisoned."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from trtllm_kimi.ops import mla_decode
from trtllm_kimi.ops.mla.context import mla_context
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROW_DIM

SOFTMAX_SCALE = 192**-0.5
# Relative error against float64 on the same inputs, by output dtype. Rounding to bf16 alone gives
# 0.17%.
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def nan_tensor(shape, dtype, device):
    """All bits set, which is NaN in every float format."""
    return torch.empty(shape, dtype=dtype, device=device).view(torch.uint8).fill_(255).view(dtype)


def random_rows(lengths, device, seed=0, width=ROW_DIM):
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(n, width, generator=generator, device=device) for n in lengths]


def paged(requests, dtype, tokens_per_block=64, max_blocks=None):
    """Scatter each request's rows over shuffled pages. Return the pool and the page table.

    Page 0 and the other unused rows are NaN, and unused table entries point far outside. The pool
    and the table are strided as in TensorRT-LLM, where layers interleave.
    """
    device, width = requests[0].device, requests[0].shape[1]
    counts = [-(-len(rows) // tokens_per_block) for rows in requests]
    pool = nan_tensor((sum(counts) + 2, 2, tokens_per_block, width), dtype, device)[:, 1]
    table = torch.full((len(counts), 2, max_blocks or max(counts) + 1), -(2**30), dtype=torch.int32)
    table[..., ::2] = 2**30
    table = table.to(device)[:, 1]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(1)).to(device) + 1
    for entries, pages, rows in zip(table, order.split(counts), requests, strict=True):
        entries[: len(pages)] = pages
        position = torch.arange(len(rows), device=device)
        target = pages[position // tokens_per_block], position % tokens_per_block
        pool.view(torch.uint8)[target] = rows.to(dtype).view(torch.uint8)
    return pool, table


@dataclass
class DecodeCase:
    q: torch.Tensor  # [B, Q, H, 576]
    kv_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    out_dtype: torch.dtype

    @classmethod
    def of(cls, backend, fp8, q, requests, **paging):
        dtype, device = FP8 if fp8 else backend.dtype, backend.device
        pool, table = paged([rows.to(device) for rows in requests], dtype, **paging)
        # A slice, so that the lengths are only 4-byte aligned.
        lengths = torch.tensor([0, *map(len, requests)], dtype=torch.int32, device=device)[1:]
        return cls(q.to(device).to(dtype), pool, table, lengths, backend.dtype)

    @classmethod
    def random(cls, backend, fp8, lengths, heads, queries=1, seed=0, **paging):
        q, *requests = random_rows([len(lengths) * queries * heads, *lengths], backend.device, seed)
        return cls.of(backend, fp8, q.view(-1, queries, heads, ROW_DIM), requests, **paging)

    @property
    def tensors(self):
        return self.q, self.kv_cache, self.block_table, self.seq_lens

    def run(self, bmm1_scale=SOFTMAX_SCALE, **options):
        out = nan_tensor((*self.q.shape[:-1], LATENT_DIM), self.out_dtype, self.q.device)
        return mla_decode(*self.tensors, bmm1_scale=bmm1_scale, out=out, **options)

    def run_as_contexts(self, bmm1_scale=SOFTMAX_SCALE, bmm2_scale=1.0):
        """Attend through `mla_context`, with a row's first 128 columns as its key and its value.

        That gives those columns of `run`'s result, if q's other latent columns move no weight.
        """
        (batch, queries, heads, _), like = self.q.shape, self.q.new_empty(0, dtype=self.out_dtype)
        q = self.q.to(like).flatten(0, 1)
        out = nan_tensor((batch, queries, heads, 128), like.dtype, like.device)
        mla_context(
            torch.cat([q[..., :128], q[..., LATENT_DIM:]], -1),
            torch.eye(128, LATENT_DIM).to(like).repeat(heads, 2, 1),
            self.kv_cache,
            self.block_table,
            queries * torch.arange(batch + 1, dtype=torch.int32, device=like.device),
            F.pad(self.seq_lens, (1, 0)).cumsum(0, dtype=torch.int32),
            total_kv_len=int(self.seq_lens.sum()),
            softmax_scale=bmm1_scale / bmm2_scale,
            kv_scale=bmm2_scale,
            out=out.flatten(0, 1),
        )
        return out

    def expected(self, bmm1_scale=SOFTMAX_SCALE, bmm2_scale=1.0):
        return mla_decode_reference(*self.tensors, bmm1_scale, bmm2_scale, torch.float64)
