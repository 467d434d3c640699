"""The KDA layer: golden tensors, projection strategies, ranks, and the ways a step can mix."""

import dataclasses
import math

import pytest
import torch
from safetensors.torch import load_file

from tests.generation import capture
from tests.mixers import LAYER_LIMIT, Served, loaded
from tests.numerics import relative_error
from trtllm_kimi.mamba import KdaConfig, KdaMixer, ProjectionConfig

GOLDENS = {
    "kimi-k3-tiny": KdaConfig(256, 4, gate_lower_bound=-5.0, full_rank_output_gate=True),
    "kimi-linear-tiny": KdaConfig(192, 4),
}
SMALL = KdaConfig(64, 1, gate_lower_bound=-5.0, full_rank_output_gate=True)
STRATEGIES = ["merged_low_rank", "composed"]
# Three mantissa bits in both operands of q, k and v: about 3.7% in each before the layer.
FP8_LIMIT = 0.1


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def like(request):
    """A device with its usual dtype and kernels."""
    dtype = torch.float32 if request.param == "cpu" else torch.bfloat16
    return {"dtype": dtype, "device": request.param}


@pytest.fixture(scope="module", params=GOLDENS)
def golden(request, shared_dir):
    folder, marker = shared_dir / "golden" / request.param, "layers.1.self_attn."
    tensors = load_file(folder / "model.safetensors")
    weights = {name.split(marker)[1]: x for name, x in tensors.items() if marker in name}
    return GOLDENS[request.param], weights, load_file(folder / "expected.safetensors")


def _random_weights(config):
    torch.manual_seed(0)
    size, width, hidden = config.head_dim, config.num_heads * config.head_dim, config.hidden_size
    shapes = {f"{x}_proj": (width, hidden) for x in "qkvg"}
    shapes |= {f"{x}_conv1d": (width, 1, 4) for x in "qkv"}
    shapes |= {"f_a_proj": (size, hidden), "f_b_proj": (width, size), "o_norm": (size,)}
    shapes |= {"b_proj": (config.num_heads, hidden), "o_proj": (hidden, width)}
    weights = {f"{name}.weight": torch.randn(s) / s[-1] ** 0.5 for name, s in shapes.items()}
    return weights | {"A_log": torch.zeros(config.num_heads), "dt_bias": torch.randn(width) - 4}


def _small(heads=1, **options):
    config = dataclasses.replace(SMALL, num_heads=heads)
    return Served(loaded(KdaMixer(config, 1, **options), _random_weights(config)))


def _exact(x, heads=1):
    return _small(heads, dtype=torch.float32).run(x)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("cuts", [(150,), (1, 3, 70, 146)], ids=["whole", "cut"])
def test_golden_layer(golden, like, strategy, cuts):
    config, weights, expected = golden
    mixer = KdaMixer(config, 1, projection=ProjectionConfig(strategy), **like)
    served, limit = Served(loaded(mixer, weights)), LAYER_LIMIT[like["dtype"]]
    out = served.run(expected["layer1.attn_in"], cuts)
    assert relative_error(out, expected["layer1.attn_out"]) < limit
    assert relative_error(served.pools.temporal[1], expected["layer1.state"]) < limit
    assert relative_error(served.pools.conv[1], expected["layer1.conv_state"][:, 1:]) < limit


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fp8_qkv_weights(golden, like, strategy):
    config, weights, expected = golden
    projection = ProjectionConfig(strategy, overlap=True, fp8_qkv=True)
    mixer = loaded(KdaMixer(config, 1, projection=projection, **like), weights)
    out = Served(mixer).run(expected["layer1.attn_in"][:40], [38])
    assert 0.01 < relative_error(out, expected["layer1.attn_out"][:40]) < FP8_LIMIT


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("tp_size", [2, 4])
def test_ranks_sum_to_the_whole_layer(golden, strategy, tp_size):
    config, weights, expected = golden
    options = {"projection": ProjectionConfig(strategy), "dtype": torch.float32}
    ranks = [KdaMixer(config, 1, tp_size=tp_size, tp_rank=r, **options) for r in range(tp_size)]
    x = expected["layer1.attn_in"][:12]
    total = sum(Served(loaded(rank, weights)).run(x, [10]) for rank in ranks)
    assert relative_error(total, expected["layer1.attn_out"][:12]) < 1e-5


@pytest.mark.parametrize("name", ["f_a_proj.weight", "f_b_proj.weight"])
def test_reloading_a_factor_rebuilds_the_composed_weight_in_place(name):
    served = _small(projection=ProjectionConfig("composed"), dtype=torch.float32)
    weights, x = _random_weights(SMALL), torch.randn(6, 64)
    weights[name] = -3 * weights[name]
    addresses = [weight.data_ptr() for weight in served.mixer.parameters()]
    served.mixer.load_weight(name, weights[name])
    expected = Served(loaded(KdaMixer(SMALL, 1, dtype=torch.float32), weights)).run(x)
    assert relative_error(served.run(x), expected) < 1e-5 < relative_error(_exact(x), expected)
    assert [weight.data_ptr() for weight in served.mixer.parameters()] == addresses


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_qkv", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_overlap_under_capture_and_with_recycled_memory(strategy, fp8_qkv):
    config = dataclasses.replace(GOLDENS["kimi-k3-tiny"], hidden_size=2048)
    weights, x = _random_weights(config), torch.randn(64, 8, 2048).bfloat16().cuda()
    serial, forked = (
        loaded(KdaMixer(config, 1, projection=projection, device="cuda"), weights)
        for projection in (
            ProjectionConfig(strategy, overlap, fp8_qkv) for overlap in (False, True)
        )
    )

    def project(mixer, x):
        # The input is made late, and the results are freed at once.
        torch.cuda._sleep(100_000)
        return torch.cat([part.flatten(1) for part in mixer.project(x + 0)], 1)

    expected = torch.stack([project(serial, rows) for rows in x])
    eager = torch.stack([project(forked, rows) for rows in x])
    graph, replayed = capture(lambda: torch.stack([project(forked, rows) for rows in x]))
    x.copy_(x.flip(0))
    graph.replay()
    assert relative_error(eager, expected) < 4e-3
    assert torch.equal(replayed.flip(0), eager)


def test_padded_a_log_is_per_head():
    mixer = KdaMixer(KdaConfig(16, 96), 0, tp_size=8, tp_rank=7)
    a_log = torch.cat([torch.arange(96) / 100, torch.zeros(32)])
    mixer.load_weight("A_log", a_log)
    expected = pytest.approx([head / 100 for head in range(84, 96)])
    assert mixer.A_log.tolist() == expected
    a_log[100] = 0.5
    with pytest.raises(ValueError, match=r"A_log must hold .* but entry 100 is 0\.5"):
        mixer.load_weight("A_log", a_log)
    assert mixer.A_log.tolist() == expected


def test_bad_weights_settings_and_inputs():
    served = _small(dtype=torch.float32)
    for name, shape in ("b_proj.weight", (2, 64)), ("k_conv1d.weight", (64, 4)), ("A_log", (1, 1)):
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            served.mixer.load_weight(name, torch.zeros(shape))
    with pytest.raises(ValueError, match=r"g_a_proj\.weight is not among"):
        served.mixer.load_weight("g_a_proj.weight", torch.zeros(64, 64))
    with pytest.raises(ValueError, match=r"hidden_states must have shape \[3, 64\]"):
        served.mixer(served.prepare([(0, 0, torch.zeros(3, 64))])[:2], served.metadata)
    with pytest.raises(ValueError, match="multiple of tp_size"):
        KdaMixer(SMALL, 0, tp_size=2)
    for name, value in ("conv_width", 1), ("gate_lower_bound", 5), ("rms_norm_eps", 0):
        with pytest.raises(ValueError, match=name):
            KdaMixer(dataclasses.replace(SMALL, **{name: value}), 0)
    with pytest.raises(ValueError, match="strategy must be in"):
        ProjectionConfig("fastest")


@pytest.mark.parametrize("route", ["context", "decode", "verify"])
def test_a_one_token_prompt_never_sees_its_slots_last_owner(like, route):
    served, x = _small(**like), torch.randn(3, 3, 64)
    served.step([(0, 0, x[0, :2]), (1, 0, x[1, :2])])
    served.pools.temporal[2] = served.pools.conv[2] = math.nan
    prompt, others = (2, 0, x[2, :1]), [(0, 2, x[0, 2:]), (1, 2, x[1, 2:])]
    if route == "context":
        out = served.step([prompt], others)
    else:
        out = served.step(
            [], [prompt, *others], num_accepted=[0] * 3 if route == "verify" else None
        )
    if route == "verify":
        served.cache.commit([2], [1])
    expected = torch.cat([_exact(x[2, :1]), _exact(x[0])[2:], _exact(x[1])[2:]])
    assert relative_error(torch.cat(out), expected) < LAYER_LIMIT[like["dtype"]]
    window = served.pools.conv[2]
    assert not window[:, :2].any() and window[:, 2].abs().sum() > 0
    assert served.pools.temporal[2].isfinite().all()


def test_graph_padding_borrows_no_waiting_requests_slot(like):
    served, x = _small(**like), torch.randn(4, 3, 64)
    slots = served.cache.allocate(4)
    served.step([(slot, 0, x[slot, :2]) for slot in slots])
    before = [pool[3].clone() for pool in served.pools[:2]]
    padding = (served.cache.dummy_slot, 0, torch.zeros(1, 64))
    out = served.step([], [*((slot, 2, x[slot, 2:]) for slot in slots[:3]), padding])
    assert all(map(torch.equal, (pool[3] for pool in served.pools[:2]), before))
    expected = torch.cat([_exact(x[slot])[2:] for slot in slots[:3]])
    assert relative_error(torch.cat(out[:3]), expected) < LAYER_LIMIT[like["dtype"]]


def test_requests_resume_from_a_shared_snapshot(like):
    served, x = _small(**like), torch.randn(70, 64)
    served.step([(0, 0, x)], snapshots=[[(65, 3)]])
    before = [pool[3].clone() for pool in served.pools[:2]]
    short, long = served.step([(1, 65, x[65:66]), (2, 65, x[65:])], source_slots=[3, 3])
    expected, limit = _exact(x), LAYER_LIMIT[like["dtype"]]
    assert relative_error(short, expected[65:66]) < limit
    assert relative_error(long, expected[65:]) < limit
    assert all(map(torch.equal, (pool[3] for pool in served.pools[:2]), before))


@pytest.mark.parametrize("heads", [6, 12])
@pytest.mark.parametrize("contexts", [1, 2, 3])
def test_verify_behind_contexts_then_flush_and_decode(like, contexts, heads):
    served = Served(_small(heads, **like).mixer, capacity=5)
    x, wrong = torch.randn(2, 8, 64), torch.randn(3, 64)
    served.step([(0, 0, x[0, :2]), (1, 0, x[1, :2])])
    prompts = [(2 + row, 0, x[0, : row + 1]) for row in range(contexts)]
    drafts = [(0, 2, x[0, 2:5]), (1, 2, torch.cat([x[1, 2:3], wrong[:2]]))]
    *_, first, _ = served.step(prompts, drafts, num_accepted=[0, 0])
    second, _ = served.step([], [(1, 3, x[1, 3:6]), (0, 5, wrong)], num_accepted=[1, 3])
    served.cache.commit([1, 0], [2, 0])
    last = served.step([], [(0, 5, x[0, 5:6]), (1, 5, x[1, 5:6])])
    a, b = _exact(x[0], heads), _exact(x[1], heads)
    for got, expected in zip((first, second, *last), (a[2:5], b[3:6], a[5:6], b[5:6]), strict=True):
        assert relative_error(got, expected) < LAYER_LIMIT[like["dtype"]]


@pytest.mark.gpu
def test_a_decode_graph_follows_the_metadata():
    served, x = _small(device="cuda"), torch.randn(2, 4, 64)
    served.step([(3, 0, x[0, :3]), (2, 0, x[1, :3])])
    hidden = served.prepare([], [(0, 1, x[0, :1]), (1, 1, x[1, :1])])
    graph, out = capture(lambda: served.mixer(hidden, served.metadata))
    hidden.copy_(served.prepare([], [(3, 3, x[0, 3:]), (2, 3, x[1, 3:])]))
    graph.replay()
    assert relative_error(out, torch.cat([_exact(x[0])[3:], _exact(x[1])[3:]])) < 2e-2


def test_the_names_of_transformers_module_load_alike():
    config = dataclasses.replace(SMALL, num_heads=2)
    weights = _random_weights(config)
    expected = loaded(KdaMixer(config, 0, tp_size=2, tp_rank=1), weights)
    weights["conv1d.weight"] = torch.cat([weights.pop(f"{x}_conv1d.weight") for x in "qkv"])
    mixer = KdaMixer(config, 0, tp_size=2, tp_rank=1)
    for name, tensor in weights.items():
        prefix = "forget_gate." if name.startswith(("f_", "A_log", "dt_bias")) else ""
        mixer.load_weight(prefix + name, tensor)
    assert all(map(torch.equal, mixer.parameters(), expected.parameters()))
