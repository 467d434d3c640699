"""A step's MLA decode in our op's terms. Nothing here imports vLLM."""

from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops import mla_decode
from trtllm_kimi.ops.mla.latent import FP8

# Longer queries go to context attention. Expanding a cached row into keys and values costs what
# about 170 absorbed queries do, and the absorbed kernel runs at a lower rate.
LONGEST_CHAIN = 128


class Chains(NamedTuple):
    """The queries of a step's requests: `length` each, or at most that many between `offsets`."""

    length: int
    offsets: torch.Tensor | None = None


def chain_forms(verify_length: int, longest: int) -> list[tuple[int, bool]]:
    """List each length that `choose_chains` may give, and whether it is ragged."""
    uniform, ragged = {1, min(verify_length, longest)}, {min(verify_length, longest), longest} - {1}
    return [(n, False) for n in sorted(uniform)] + [(n, True) for n in sorted(ragged)]


def choose_chains(
    host_offsets: torch.Tensor, offsets: torch.Tensor, tokens: int, verify_length: int, longest: int
) -> Chains:
    """Describe the queries in one of a few forms, so that warm-up can build every kernel.

    `tokens` counts a graph's padding, whose rows are empty by the offsets and see no cached row.
    """
    length, requests = int(host_offsets.diff().max()), len(host_offsets) - 1
    if length in (1, verify_length) and tokens == length * requests:
        return Chains(length)
    return Chains(verify_length if 1 < verify_length >= length else longest, offsets)


def attend(
    q: torch.Tensor, cache: torch.Tensor, decode: Any, layer: Any, scale: float, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `[T, H, 512]` for the queries `[T, H, 576]`, and their log-sum-exp `[T, H]`."""
    options: dict[str, Any] = {"bmm1_scale": scale}
    if cache.dtype == FP8:
        # From the tensors, which a reload of the weights refills. `addr` makes it one launch.
        q_scale, k_scale = layer._q_scale.view(1), layer._k_scale.view(1)
        product = torch.addr(q_scale, q_scale, k_scale, beta=0, alpha=scale)
        options = {"bmm1_scale": product, "bmm2_scale": k_scale}
    tokens, heads, _ = q.shape
    length, offsets = decode.chains
    if offsets is None:
        q = q.unflatten(0, (-1, length))
    else:
        options |= {"cu_seqlens": offsets, "max_query_len": length}
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if with_lse else None
    out = mla_decode(q, cache, decode.block_table, decode.seq_lens, lse=lse, **options)
    return out.view(tokens, heads, -1), None if lse is None else lse.view(tokens, heads)
