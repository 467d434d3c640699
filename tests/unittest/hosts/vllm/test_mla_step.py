"""vLLM's MLA decode metadata, turned into calls of our op."""

from itertools import accumulate, product
from types import SimpleNamespace

import pytest
import torch

from tests.numerics import relative_error
from trtllm_kimi.hosts.vllm.mla_step import Chains, attend, chain_forms, choose_chains

PAGE, HEADS, SCALE = 48, 4, 192**-0.5
FP8 = torch.float8_e4m3fn
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def chains_for(lengths, verify_length, device="cpu"):
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return choose_chains(offsets, offsets.to(device), sum(lengths), verify_length, 128)


@pytest.mark.parametrize("verify_length", [1, 4])
def test_every_step_takes_a_form_that_warm_up_built(verify_length):
    seen = set()
    for lengths in product([1, 2, 4, 5, 128], repeat=2):
        length, offsets = chains_for(lengths, verify_length)
        assert max(lengths) <= length
        assert offsets is not None or set(lengths) == {length}
        seen.add((length, offsets is not None))
    assert seen == set(chain_forms(verify_length, 128))


def run(q, sequences, chains, scales, with_lse=False):
    """Page the sequences' rows backwards, as float32 values that the cache's dtype holds."""
    pages = -(-max(map(len, sequences)) // PAGE)
    cache = torch.zeros(len(sequences), pages * PAGE, 576)
    for rows, padded in zip(sequences, cache, strict=True):
        padded[: len(rows)] = rows
    cache = cache.view(-1, PAGE, 576).flip(0).to(q)
    table = torch.arange(len(cache), dtype=torch.int32).flip(0).view(-1, pages).to(q.device)
    lengths = table.new_tensor([len(rows) for rows in sequences])
    decode = SimpleNamespace(block_table=table, seq_lens=lengths, chains=chains)
    q_scale, k_scale = (torch.tensor(scale, device=q.device) for scale in scales)
    layer = SimpleNamespace(_q_scale=q_scale, _k_scale=k_scale)
    return attend(q, cache, decode, layer, SCALE, with_lse)


def exact(q, rows, scales):
    q, rows = q.cpu().double() * scales[0], rows.double() * scales[1]
    hidden = torch.ones(len(q), len(rows), dtype=torch.bool).triu(len(rows) - len(q) + 1)
    scores = (SCALE * q @ rows.T).masked_fill(hidden[:, None], -torch.inf)
    return scores.softmax(-1) @ rows[:, :512]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [(1, 1), (4, 4), (4, 1), (1, 20)])
@pytest.mark.parametrize(("dtype", "scales"), [(torch.bfloat16, (1.0, 1.0)), (FP8, (0.5, 3.0))])
def test_chains_and_scales(device, lengths, dtype, scales):
    torch.manual_seed(0)
    sequences = [torch.randn(n, 576).to(dtype).float() for n in (70, 25)]
    q = torch.randn(sum(lengths), HEADS, 576).to(device, dtype)
    out, lse = run(q, sequences, chains_for(lengths, 4, device), scales)
    expected = [exact(*pair, scales) for pair in zip(q.split(lengths), sequences, strict=True)]
    assert lse is None
    assert relative_error(out.cpu(), torch.cat(expected)) < (0.04 if dtype == FP8 else 0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "scales"), [(torch.bfloat16, (1.0, 1.0)), (FP8, (0.5, 3.0))])
@pytest.mark.parametrize("tokens", [2, 200])  # With two, a rank holds no row.
def test_shards_of_a_sequence_merge_by_their_lse(device, dtype, scales, tokens):
    """Context parallelism deals a sequence's rows out to the ranks in turn."""
    torch.manual_seed(0)
    rows = torch.randn(tokens, 576).to(dtype).float()
    q = torch.randn(1, HEADS, 576).expand(3, -1, -1).to(device, dtype).contiguous()
    out, lse = run(q, [rows[rank::3] for rank in range(3)], Chains(1), scales, with_lse=True)
    merged = (lse.softmax(0)[..., None] * out.float()).sum(0, keepdim=True)
    assert relative_error(merged.cpu(), exact(q[:1], rows, scales)) < (
        0.04 if dtype == FP8 else 0.01
    )
