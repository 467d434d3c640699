"""`PrimsTSFmha` and the manager, driven with the buffers that a host's preprocessing makes."""

import dataclasses
import math

import pytest
import torch

from tests.conftest import Backend
from tests.mla_cases import ERROR_LIMITS, SOFTMAX_SCALE, nan_tensor, random_rows
from tests.numerics import relative_error
from trtllm_kimi.attention_backend import (
    AttentionForwardArgs,
    AttentionInputType,
    AttentionLayer,
    AttentionMetadata,
    FmhaManager,
    KvCacheManager,
    PagedLatentCache,
    PrimsTSFmha,
)
from trtllm_kimi.attention_backend.fmha.fallback import FallbackFmha
from trtllm_kimi.attention_backend.fmha.mla_inputs import view_quantized_query
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier

CPU = Backend(Tier.REFERENCE, torch.device("cpu"), torch.bfloat16)
BMM1, BMM2 = 0.025, 1.75
both_caches = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])


class Step:
    """A generation step behind one context row, over a cache of two layers."""

    def __init__(self, backend, heads=6, batch=2, queries=1, capacity=128, fp8=True):
        self.heads, self.batch, self.queries, self.fp8 = heads, batch, queries, fp8
        self.capacity, device = capacity, backend.device
        dtype, pages = FP8 if fp8 else backend.dtype, batch * capacity // 32
        self.cache = PagedLatentCache(
            [0, 1], pages, tokens_per_block=32, dtype=dtype, device=device
        )
        for layer, rows in enumerate(random_rows([pages * 32] * 2, device)):
            self.cache.get_buffers(layer).copy_(rows.view(-1, 32, 576))
        self.metadata = AttentionMetadata(66, 1024, capacity, KvCacheManager(self.cache), device)
        self.managers = [FmhaManager(AttentionLayer(layer, heads)) for layer in (0, 1)]
        # With FP8, q stays NaN: the query must come from the buffer, which is longer than needed.
        self.q = nan_tensor((batch * queries, heads * 576), backend.dtype, device)
        output = nan_tensor((batch * queries, heads * 512), backend.dtype, device)
        self.args = AttentionForwardArgs(output, AttentionInputType.generation_only)
        self.query = self.q
        if fp8:
            self.args.quant_q_buffer = nan_tensor(self.q.numel() + 64, torch.uint8, device)
            self.args.mla_bmm1_scale = torch.tensor([BMM1, BMM1 * math.log2(math.e)], device=device)
            self.args.mla_bmm2_scale = torch.tensor([BMM2], device=device)
            self.query = self.args.quant_q_buffer[:-64].view(FP8).view(self.q.shape)
        self.draw(seed=0)

    def draw(self, seed):
        """Change the query, the page table and the lengths, in place."""
        generator = torch.Generator().manual_seed(seed)
        self.query.copy_(torch.randn(self.q.shape, generator=generator))
        self.pages = torch.randperm(self.cache.capacity, generator=generator).view(self.batch, -1)
        room = self.capacity - self.queries + 1
        self.cached = torch.randint(room, (self.batch,), generator=generator).tolist()
        new, pages = [3] + [self.queries] * self.batch, [[0], *self.pages.tolist()]
        self.metadata.prepare(new, [0, *self.cached], num_contexts=1, pages=pages)

    @property
    def call(self):
        return self.q, None, None, self.metadata, self.args

    def run(self, layer=0):
        library = self.managers[layer].select(*self.call)
        library.forward(*self.call)
        return library

    def assert_output(self, layer=0):
        bmm1, bmm2 = (BMM1, BMM2) if self.fp8 else (SOFTMAX_SCALE, 1.0)
        rows = self.cache.get_buffers(layer).double()[self.pages].flatten(1, 2)
        q = self.query.double().view(self.batch, self.queries, self.heads, 576)
        own_row = torch.tensor(self.cached)[:, None] + torch.arange(self.queries)
        hidden = (torch.arange(self.capacity) > own_row[..., None, None]).to(q.device)
        scores = (q @ rows[:, None].mT * bmm1).masked_fill(hidden, -torch.inf)
        expected = scores.softmax(-1) @ rows[:, None, :, :512] * bmm2
        output = self.args.output
        assert relative_error(output, expected.view(output.shape)) < ERROR_LIMITS[output.dtype]


@both_caches
@pytest.mark.parametrize("batch", [2, 65])
@pytest.mark.parametrize("heads", [6, 12, 96])
def test_two_layers(tuned_backend, heads, batch, fp8):
    if tuned_backend.interpreted and (heads, batch) != (6, 2):
        pytest.skip("too slow for Triton's interpreter")
    step = Step(tuned_backend, heads, batch, fp8=fp8)
    for layer in (0, 1):
        assert isinstance(step.run(layer), PrimsTSFmha)
        step.assert_output(layer)


@pytest.mark.parametrize(
    ("heads", "queries", "library"),
    [
        (1, 8, PrimsTSFmha),
        (1, 9, FallbackFmha),
        pytest.param(96, 8, PrimsTSFmha, marks=pytest.mark.gpu),
        pytest.param(12, 128, FallbackFmha, marks=pytest.mark.gpu),
    ],
)
def test_causal_chains(tuned_backend, heads, queries, library):
    step = Step(tuned_backend, heads, queries=queries, capacity=max(128, 2 * queries))
    assert isinstance(step.run(), library)
    step.assert_output()


@pytest.mark.parametrize(
    ("heads", "capacity", "fp8", "library"),
    [
        (6, 64, True, FallbackFmha),
        (64, 64, True, FallbackFmha),
        (6, 128, True, PrimsTSFmha),
        (96, 64, True, PrimsTSFmha),
        (6, 64, False, PrimsTSFmha),
    ],
)
def test_page_capacity_fallback(heads, capacity, fp8, library):
    # The pool holds more than 128 tokens in every case, and live lengths are shorter.
    step = Step(CPU, heads, batch=3, capacity=capacity, fp8=fp8)
    assert isinstance(step.run(), library)
    step.assert_output()


def test_fallback_is_logged_once_with_its_reason(caplog):
    step = Step(CPU, capacity=64)
    step.run(0), step.run(1)
    (message,) = caplog.messages
    assert "from PrimsTSFmha to FallbackFmha" in message
    assert "holds 128 tokens, got 64" in message


def test_selection_is_cached_across_lengths_but_not_capacities(monkeypatch):
    step, small = Step(CPU), Step(CPU, capacity=64)
    library = step.run()
    assert isinstance(step.managers[0].select(*small.call), FallbackFmha)
    monkeypatch.setattr(library, "refusal", lambda *_: "asked again")
    step.draw(seed=1)
    assert step.run() is library


def test_scales_are_read_once_and_the_workspace_is_kept():
    step = Step(CPU)
    step.run()
    workspace = step.metadata.effective_workspace
    step.args.mla_bmm1_scale.fill_(torch.nan)
    step.args.mla_bmm2_scale.fill_(torch.nan)
    step.draw(seed=1)
    step.run()
    step.assert_output()
    assert step.metadata.effective_workspace is workspace


def test_quantized_query_is_viewed_not_copied():
    step = Step(CPU)
    view = view_quantized_query(step.args.quant_q_buffer, step.q)
    assert (view.data_ptr(), view.dtype) == (step.args.quant_q_buffer.data_ptr(), FP8)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("quant_q_buffer", None, "needs the quant_q_buffer"),
        ("quant_q_buffer", torch.zeros(100, dtype=torch.uint8), "must hold 6912 bytes, got 100"),
        ("quant_q_buffer", torch.zeros(6912), "quant_q_buffer must have dtype"),
        ("quant_q_buffer", torch.zeros(6912, 2, dtype=torch.uint8)[:, 0], "must be contiguous"),
        ("mla_bmm1_scale", None, "needs the mla_bmm1_scale"),
        ("mla_bmm1_scale", torch.ones(2).half(), "mla_bmm1_scale must have dtype"),
        ("mla_bmm1_scale", torch.tensor([torch.inf, 1]), "must be positive and finite"),
        ("mla_bmm2_scale", torch.zeros(0), "needs the mla_bmm2_scale"),
        ("mla_bmm2_scale", torch.zeros(1), "must be positive and finite"),
        ("output", torch.zeros(2, 6 * 576).bfloat16(), "output must have shape"),
    ],
)
def test_malformed_buffer_raises(name, value, message):
    step = Step(CPU)
    setattr(step.args, name, value)
    with pytest.raises(ValueError, match=message):
        step.run()


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("args", "out_scale", torch.ones(1), "quantized output"),
        ("args", "output_sf", torch.ones(1), "quantized output"),
        ("args", "output", torch.zeros(2, 6 * 512).to(FP8), "quantized output"),
        ("args", "attention_mask_data", torch.ones(1), "tree and custom masks"),
        ("metadata", "is_spec_dec_tree", True, "tree and custom masks"),
        ("attn", "sparse_params", object(), "sparse attention"),
        ("attn", "is_mla_enable", False, "the layer is not MLA"),
    ],
)
def test_unsupported_call_is_declined_with_each_reason(owner, name, value, reason):
    step = Step(CPU)
    step.run()  # A cached selection must not answer for the changed call.
    if owner == "attn":
        step.managers[0] = FmhaManager(dataclasses.replace(step.managers[0].attn, **{name: value}))
    else:
        setattr(getattr(step, owner), name, value)
    assert not step.managers[0].fmha_libs[0].is_supported(*step.call)
    with pytest.raises(ValueError, match=f"PrimsTSFmha: {reason}.*FallbackFmha: {reason}"):
        step.run()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "batch", "capacity", "fp8"),
    [(6, 2, 128, True), (12, 65, 512, True), (96, 2, 512, False), (6, 2, 64, True)],
)
def test_replay_reads_new_query_pages_and_lengths(tuned_backend, heads, batch, capacity, fp8):
    if tuned_backend.device.type != "cuda":
        pytest.skip("graphs need a CUDA device")
    step = Step(tuned_backend, heads, batch, capacity=capacity, fp8=fp8)
    step.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step.run()
    for seed in (1, 2):
        step.draw(seed)
        graph.replay()
        step.assert_output()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@both_caches
def test_capture_without_warm_up_is_a_clear_error(fp8):
    step = Step(dataclasses.replace(CPU, device=torch.device("cuda", 0)), fp8=fp8)
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="without warm-up"), torch.cuda.graph(graph):
        step.run()
    step.run()
    step.assert_output()
