"""Ragged chains, `lse`, and any page size and row width, against plain dense attention."""

import random
from dataclasses import dataclass
from itertools import accumulate, pairwise

import pytest
import torch

from tests.conftest import Backend
from tests.layouts import int32
from tests.mla_cases import ERROR_LIMITS, SOFTMAX_SCALE, nan_tensor, paged, random_rows
from tests.numerics import relative_error, same_bits
from trtllm_kimi.ops import mla_decode
from trtllm_kimi.ops.mla.decode import workspace_size
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier

CPU = Backend(Tier.REFERENCE, torch.device("cpu"), torch.float32)
both_caches = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])
# Absolute. A lone bf16 weight is rounded by up to 2^-8, and the sum follows it.
LSE_LIMIT = 5e-3


@dataclass
class Ragged:
    """Requests of (query tokens, rows), between tokens of padding that hold NaN."""

    backend: Backend
    fp8: bool
    requests: list[tuple[int, int]]
    heads: int
    padding: tuple[int, int] = (0, 0)
    page: int = 64
    widths: tuple[int, int] = (576, 512)

    def __post_init__(self):
        counts, lengths = zip(*self.requests, strict=True)
        dtype, device = FP8 if self.fp8 else self.backend.dtype, self.backend.device
        self.bounds = list(accumulate(counts, initial=self.padding[0]))
        tokens = self.bounds[-1] + self.padding[1]
        drawn = random_rows([tokens * self.heads, *lengths], device, width=self.widths[0])
        drawn[0] = drawn[0].view(tokens, self.heads, -1)
        drawn[0][: self.bounds[0]] = drawn[0][self.bounds[-1] :] = torch.nan
        self.q, *self.rows = (x.to(dtype) for x in drawn)
        self.pool, self.table = paged(self.rows, dtype, self.page)
        self.seq_lens = int32(self.backend, *lengths)
        self.cu_seqlens, self.bound = int32(self.backend, *self.bounds), max(1, *counts)

    def run(self):
        device, shape = self.q.device, self.q.shape[:2]
        lse = nan_tensor(shape, torch.float32, device)
        out = mla_decode(
            self.q, self.pool, self.table, self.seq_lens, bmm1_scale=SOFTMAX_SCALE, bmm2_scale=0.5,
            cu_seqlens=self.cu_seqlens, max_query_len=self.bound, value_width=self.widths[1],
            lse=lse, out=nan_tensor((*shape, self.widths[1]), self.backend.dtype, device),
            workspace=nan_tensor(workspace_size(device), torch.uint8, device),
        )  # fmt: skip
        return out, lse

    def check(self, out, lse):
        sees_a_row = torch.zeros(len(out), dtype=torch.bool, device=out.device)
        for (first, stop), rows in zip(pairwise(self.bounds), self.rows, strict=True):
            first, rows = max(first, stop - len(rows)), rows.double()
            if first == stop:
                continue
            sees_a_row[first:stop] = True
            scores = self.q[first:stop].double().transpose(0, 1) @ rows.T * SOFTMAX_SCALE
            scores += torch.full_like(scores[0], -torch.inf).triu(len(rows) - (stop - first) + 1)
            expected = 0.5 * scores.softmax(-1) @ rows[:, : self.widths[1]]
            error = relative_error(out[first:stop], expected.transpose(0, 1))
            assert error < ERROR_LIMITS[out.dtype], f"tokens {first} to {stop}"
            assert (lse[first:stop] - scores.logsumexp(-1).T).abs().max() < self.lse_limit
        assert not out[~sees_a_row].any()
        assert (lse[~sees_a_row] == -torch.inf).all()

    @property
    def lse_limit(self):
        # Hopper sums FP8 products in an accumulator of about 14 bits.
        return 4 * LSE_LIMIT if self.fp8 and self.q.is_cuda else LSE_LIMIT


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("fp8", "requests", "heads"),
    [
        pytest.param(True, [(1, 300), (0, 70), (3, 2), (4, 66), (1, 0), (0, 0)], 3, id="drafts"),
        pytest.param(True, [(1, 70), (12, 130), (0, 9), (4, 64), (5, 5)], 16, id="extensions"),
        pytest.param(False, [(1, 40), (9, 100), (4, 33)], 12, id="bf16"),
    ],
)
def test_chains_with_empty_requests_and_padding(tuned_backend, fp8, requests, heads):
    case = Ragged(tuned_backend, fp8, requests, heads, padding=(1, 2))
    case.check(*case.run())


@pytest.mark.emulated
def test_nothing_but_padding(tuned_backend):
    case = Ragged(tuned_backend, True, [(0, 5), (0, 0)], heads=3, padding=(0, 2))
    case.check(*case.run())
    case.table, case.seq_lens, case.cu_seqlens = (
        case.table[:0],
        case.seq_lens[:0],
        case.cu_seqlens[:1],
    )
    case.check(*case.run())


@pytest.mark.emulated
@pytest.mark.parametrize("page", [1, 7, 48, 256, 272])
def test_any_page_size(tuned_backend, page):
    case = Ragged(tuned_backend, True, [(2, 300), (1, 17)], heads=3, page=page)
    if tuned_backend.tier is Tier.HOPPER and page % 16:
        with pytest.raises(ValueError, match="pages of a multiple of 16 rows"):
            case.run()
    else:
        case.check(*case.run())


@both_caches
@pytest.mark.parametrize("widths", [(160, 128), (320, 256), (22, 14)], ids=str)
def test_other_widths(backend, fp8, widths):
    case = Ragged(backend, fp8, [(2, 70), (1, 5)], heads=3, widths=widths)
    if backend.tier is Tier.TRITON and widths == (22, 14):
        with pytest.raises(ValueError, match="got 14 and 8"):
            case.run()
    else:
        case.check(*case.run())


@pytest.mark.emulated
def test_shards_of_one_sequence_merge_by_their_lse(tuned_backend):
    """As context parallelism does it. One shard is empty."""
    whole = Ragged(tuned_backend, True, [(1, 200)], heads=12)
    pool, table = paged(whole.rows[0].split([130, 0, 70]), FP8)
    lse = nan_tensor((3, 12), torch.float32, pool.device)
    out = mla_decode(
        whole.q.expand(3, -1, -1), pool, table, int32(tuned_backend, 130, 0, 70),
        bmm1_scale=SOFTMAX_SCALE, bmm2_scale=0.5, lse=lse,
        out=nan_tensor((3, 12, 512), tuned_backend.dtype, pool.device),
    )  # fmt: skip
    merged = (out * lse.softmax(0)[..., None]).sum(0, keepdim=True)
    whole.check(merged.to(out.dtype), lse.logsumexp(0, keepdim=True))


@pytest.mark.emulated
def test_a_request_does_not_depend_on_its_neighbours_queries(tuned_backend):
    case = Ragged(tuned_backend, True, [(1, 1100), (2, 9)], heads=3)
    before = case.run()
    case.q.view(torch.uint8)[1], case.q.view(torch.uint8)[2] = 0x7E, 0x7F  # 448 and NaN
    assert all(same_bits(new[0], old[0]) for new, old in zip(case.run(), before, strict=True))


def test_reference_ignores_autocast():
    case = Ragged(CPU, False, [(2, 70)], heads=3)
    with torch.autocast("cpu", torch.bfloat16):
        result = case.run()
    case.check(*result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_query_len": None}, "must be given together"),
        ({"max_query_len": 0}, "max_query_len must be at least 1"),
        ({"cu_seqlens": torch.zeros(2, dtype=torch.int32)}, r"cu_seqlens must have shape \[3\]"),
        ({"q": torch.zeros(2, 1, 3, 576)}, r"q must have shape \[T, H, 576\]"),
        ({"lse": torch.zeros(3, 2)}, r"lse must have shape \[3, 3\]"),
        ({"lse": torch.zeros(3, 3).half()}, "lse must have dtype"),
        ({"value_width": 578}, r"value_width must be in \[1, 576\]"),
        ({"out": (x := torch.zeros(3, 3, 512)), "lse": x.view(-1, 3)[:3]}, "lse shares memory"),
    ],
)
def test_bad_argument_is_named(change, message):
    case = Ragged(CPU, False, [(2, 5), (1, 5)], heads=3)
    arguments = dict(q=case.q, kv_cache=case.pool, block_table=case.table, seq_lens=case.seq_lens)
    arguments |= dict(bmm1_scale=1.0, cu_seqlens=case.cu_seqlens, max_query_len=2)
    with pytest.raises(ValueError, match=message):
        mla_decode(**arguments | change)


@pytest.mark.gpu
@both_caches
@pytest.mark.parametrize(("heads", "longest"), [(12, 4), (16, 8), (12, 300), (96, 5)])
def test_random_steps_that_fill_the_gpu(tuned_backend, fp8, heads, longest):
    if tuned_backend.tier is Tier.REFERENCE:
        pytest.skip("a shape for the GPU kernels")
    draw = random.Random(heads + longest)
    for batch, context in ((3, 20_000), (90, 3000), (600, 200)):
        counts = [draw.choice([0, *[1] * 8, draw.randint(1, longest)]) for _ in range(batch - 1)]
        requests = [(count, draw.randint(0, context)) for count in (longest, *counts)]
        case = Ragged(tuned_backend, fp8, requests, heads, (0, 7), page=draw.choice([64, 1088]))
        result = case.run()
        case.check(*result)
        assert all(map(same_bits, case.run(), result))


@pytest.mark.gpu
def test_a_graph_replays_with_other_chains(tuned_backend):
    backend = Backend(tuned_backend.tier, torch.device("cuda", 0), torch.bfloat16)
    case = Ragged(backend, True, [(1, 900), (0, 0), (20, 333), (2, 64)], 12, padding=(0, 3))
    live = case.cu_seqlens.clone(), case.seq_lens.clone()
    case.cu_seqlens.copy_(int32(backend, 0, 1, 2, 3, 4))
    case.seq_lens.fill_(1)
    case.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = case.run()
    case.cu_seqlens.copy_(live[0])
    case.seq_lens.copy_(live[1])
    graph.replay()
    case.check(*result)
