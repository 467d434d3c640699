"""The MLA module, against the golden checkpoints and against itself under other schedules."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.mixers import LAYER_LIMIT
from tests.numerics import relative_error
from tests.properties import seeded
from trtllm_kimi.attention_backend import (
    MLA,
    AttentionMetadata,
    KvCacheManager,
    MlaConfig,
    PagedLatentCache,
)
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import force_tier, record_tiers

LAYER = 3
CONFIGS = {
    "k3": MlaConfig(64, 4, q_lora_rank=32, use_output_gate=True),
    "linear": MlaConfig(64, 4),
    "narrow": MlaConfig(64, 4, qk_nope_head_dim=32, kv_lora_rank=128, qk_rope_head_dim=32),
}


class Server:
    """A module with a NaN-filled cache, in which request r owns every fourth page from r."""

    def __init__(self, config, weights, dtype=torch.float32, device="cpu", fp8=False, **rank):
        self.module = MLA(config, LAYER, dtype=dtype, device=device, **rank)
        for name in self.module.weight_names():
            self.module.load_weight(name, weights[name])
        cache_dtype = FP8 if fp8 else dtype
        like = dict(dtype=cache_dtype, device=device, row_width=config.row_width)
        cache = PagedLatentCache([LAYER], 40, tokens_per_block=16, **like)
        cache.get_buffers(LAYER).view(torch.uint8).fill_(255)
        self.metadata = AttentionMetadata(4, 160, 160, KvCacheManager(cache), device)
        self.cached = [0] * 4

    def prepare(self, counts, num_contexts):
        pages = [range(request, 40, 4) for request in counts]
        cached = [self.cached[request] for request in counts]
        self.metadata.prepare(list(counts.values()), cached, num_contexts, pages=pages)
        for request, count in counts.items():
            self.cached[request] += count

    def step(self, inputs, num_contexts):
        """Run `{request: new tokens}`, and return each request's output."""
        counts = {request: len(x) for request, x in inputs.items()}
        self.prepare(counts, num_contexts)
        x = torch.cat(list(inputs.values())).to(self.module.in_proj)
        return self.module(x, self.metadata).split(list(counts.values()))

    def serve(self, x, contexts, generations=()):
        """Feed one request as contexts and then generations of the given lengths."""
        pieces = enumerate(x.split([*contexts, *generations]))
        return torch.cat([self.step({0: piece}, int(i < len(contexts)))[0] for i, piece in pieces])


def random_weights(config):
    torch.manual_seed(0)
    module = MLA(config, LAYER, dtype=torch.float32)
    return {
        name: torch.randn(target.shape) * (target.shape[-1] ** -0.5 if target.dim() == 2 else 1)
        for name, (target, _) in module._targets().items()
    }


@pytest.fixture(params=["kimi-k3-tiny", "kimi-linear-tiny"])
def golden(request, shared_dir):
    folder = shared_dir / "golden" / request.param
    fields = json.loads((folder / "config.json").read_text())
    fields = fields.get("text_config", fields)
    config = MlaConfig(
        fields["hidden_size"],
        fields["num_attention_heads"],
        fields.get("q_lora_rank"),
        bool(fields.get("mla_use_output_gate")),
    )
    tensors, expected = (load_file(folder / f"{n}.safetensors") for n in ("model", "expected"))
    weights = {name.split(f"layers.{LAYER}.self_attn.")[-1]: t for name, t in tensors.items()}
    return config, weights, expected["layer3.attn_in"], expected["layer3.attn_out"]


@pytest.mark.parametrize(
    ("contexts", "generations"),
    [([150], []), ([1, 63, 66, 20], []), ([100], [1, 1, 8, 3, 37])],
    ids=["whole", "cut", "generated"],
)
def test_golden_layer_in_float32(golden, contexts, generations):
    config, weights, x, expected = golden
    assert relative_error(Server(config, weights).serve(x, contexts, generations), expected) < 1e-5


@pytest.mark.parametrize(
    ("fp8", "limit"), [(False, 0.02), (True, 0.07)], ids=["unquantized", "fp8"]
)
def test_golden_layer_on_each_tier(tuned_backend, golden, fp8, limit):
    config, weights, x, expected = golden
    # The interpreter is slow, and causality lets it stop early.
    prompt = 145 if tuned_backend.device.type == "cuda" else 12
    server = Server(config, weights, tuned_backend.dtype, tuned_backend.device, fp8)
    with record_tiers() as tiers:
        got = server.serve(x[: prompt + 5], [prompt], [1, 4])
    assert tiers["mla_decode"] == {tuned_backend.tier}
    assert relative_error(got[:prompt], expected[:prompt].to(got.device)) < limit
    assert relative_error(got[prompt:], expected[prompt : prompt + 5].to(got.device)) < limit


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_mixed_steps_equal_solo_runs(config):
    weights = random_weights(config)
    a, b, c = torch.randn(3, 40, 64)
    server = Server(config, weights)
    a0, b0 = server.step({0: a[:38], 1: b[:17]}, num_contexts=2)
    b1, c0, a1 = server.step({1: b[17:38], 2: c[:38], 0: a[38:]}, num_contexts=2)
    c1, b2 = server.step({2: c[38:], 1: b[38:]}, num_contexts=0)
    for x, pieces in ((a, [a0, a1]), (b, [b0, b1, b2]), (c, [c0, c1])):
        assert relative_error(torch.cat(pieces), Server(config, weights).serve(x, [40])) < 1e-5


@st.composite
def steps(draw):
    """Draw each request's new tokens and how many of them it keeps, and the number of contexts."""
    requests = draw(st.lists(st.integers(0, 3), min_size=1, max_size=4, unique=True))
    contexts, drafts = draw(st.integers(0, len(requests))), draw(st.integers(1, 4))
    rows = {request: (draw(st.integers(1, 26)),) * 2 for request in requests[:contexts]}
    return rows | {r: (drafts, draw(st.integers(0, drafts))) for r in requests[contexts:]}, contexts


@seeded(quick=10, on_gpu=25)
@given(st.lists(steps(), min_size=2, max_size=6))
def test_any_schedule_equals_solo_runs_and_writes_only_its_rows(tuned_backend, schedule):
    if tuned_backend.interpreted:
        pytest.skip("too slow for Triton's interpreter")
    config = CONFIGS["k3"]
    weights, prompts = random_weights(config), torch.randn(4, 160, 64)
    with force_tier(None):
        solo = [Server(config, weights).serve(x, [160]) for x in prompts]
    server = Server(config, weights, tuned_backend.dtype, tuned_backend.device)
    pool = server.metadata.kv_cache_manager.get_buffers(LAYER).view(torch.uint8)
    for rows, contexts in schedule:
        inputs, starts, before = {}, list(server.cached), pool.clone()
        for request, (count, kept) in rows.items():
            inputs[request] = prompts[request, starts[request] :][:count].clone()
            inputs[request][kept:].normal_()  # Drafts that will be rejected.
        for request, out in zip(rows, server.step(inputs, contexts), strict=True):
            start, (count, kept) = starts[request], rows[request]
            error = relative_error(out[:kept], solo[request][start : start + kept])
            assert error < LAYER_LIMIT[tuned_backend.dtype]
            server.cached[request] = start + kept
            for position in range(start, start + count):
                place = position // 16 * 4 + request, position % 16
                before[place] = pool[place]
        assert torch.equal(pool, before)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("tp_size", [2, 4])
def test_ranks_sum_to_the_whole_layer(config, tp_size):
    weights, x = random_weights(config), torch.randn(24, 64)
    ranks = [Server(config, weights, tp_size=tp_size, tp_rank=rank) for rank in range(tp_size)]
    total = sum(rank.serve(x, [20], [1, 3]) for rank in ranks)
    assert relative_error(total, Server(config, weights).serve(x, [20], [1, 3])) < 1e-5


def test_cache_scale_reaches_every_writer_and_reader():
    weights, x = random_weights(CONFIGS["linear"]), torch.randn(24, 64)
    servers = [Server(MlaConfig(64, 4, kv_cache_scale=s), weights, fp8=True) for s in (1.0, 0.5)]
    plain, scaled = (server.serve(x, [10, 10], [1, 3]) for server in servers)
    # Halving changes only exponents, and the rounding of a few subnormal values.
    assert relative_error(scaled, plain) < 5e-3
    plain, scaled = (s.metadata.kv_cache_manager.get_buffers(LAYER)[0].float() for s in servers)
    assert relative_error(scaled, 2 * plain) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])
def test_padded_graph_replays_like_eager_steps(fp8):
    config = CONFIGS["k3"]
    weights, x = random_weights(config), torch.randn(70, 64, device="cuda").bfloat16()
    eager, replayed = (Server(config, weights, x.dtype, x.device, fp8) for _ in range(2))
    expected = eager.serve(x, [62], [1] * 8)
    replayed.serve(x[:62], [62])
    module, metadata, inputs = replayed.module, replayed.metadata, x[:2].clone()
    metadata.prepare([1, 1], [0, 0], 0, pages=[[], []])
    module(inputs, metadata)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = module(inputs, metadata)
    for position in range(62, 70):
        metadata.prepare([1, 1], [position, 0], 0, pages=[range(0, 40, 4), []])
        inputs[0] = x[position]
        graph.replay()
        assert relative_error(outputs[0], expected[position]) < 0.01
        assert not outputs[1].any()


def test_bad_weights_and_settings_are_named():
    module = MLA(CONFIGS["k3"], LAYER, tp_size=2, device="meta")
    with pytest.raises(ValueError, match=r"o_proj.weight must have shape \[64, 512\]"):
        module.load_weight("o_proj.weight", torch.zeros(64, 256))
    with pytest.raises(ValueError, match=r"o_proj.weight is stored as torch.float8_e4m3fn"):
        module.load_weight("o_proj.weight", torch.zeros(64, 512).to(FP8))
    with pytest.raises(ValueError, match=r"q_proj.weight is not a weight"):
        module.load_weight("q_proj.weight", torch.zeros(1))
    with pytest.raises(ValueError, match=r"num_heads \(4\) must be a positive multiple"):
        MLA(CONFIGS["k3"], LAYER, tp_size=3)
    with pytest.raises(ValueError, match="kv_cache_scale must be positive"):
        MlaConfig(64, 4, kv_cache_scale=0.0)
