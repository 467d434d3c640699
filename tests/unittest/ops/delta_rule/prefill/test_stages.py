"""kda_prefill from projected inputs to normed output, against the float64 reference."""

import math

import pytest
import torch

from tests.conftest import Backend
from tests.numerics import relative_error, same_bits
from tests.prefill_cases import (
    PER_TOKEN,
    assert_matches,
    check_nan_stays_in_row_one,
    cut_every,
    exact,
    indices,
    make_case,
    run,
    with_snapshots,
)
from trtllm_kimi.ops import kda_decode, kda_prefill
from trtllm_kimi.ops.delta_rule.conv import causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers

CONV, NORM = ("conv_weight", "conv_pool"), ("output_gate", "norm_weight")


def with_stages(case, taps=4):
    v, generator = case["v"], torch.Generator().manual_seed(1)
    channels = sum(case[name][0].numel() for name in "qkv")

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(v.device)

    return case | {
        "conv_weight": 0.5 * normal(channels, taps),
        "conv_pool": normal(len(case["state_pool"]), channels, taps - 1).to(v.dtype),
        "output_gate": 2 * normal(*v.shape).to(v.dtype),
        "norm_weight": 1 + 0.2 * normal(v.shape[2]),
    }


def check(case):
    """Hold the output and the states to float64, and the windows to the very bits."""
    windows = case["conv_pool"]
    expected_windows = None if windows is None else windows.double()
    expected = exact(case | {"conv_pool": expected_windows})
    got = run(case)
    assert_matches(case, got, expected)
    assert windows is None or same_bits(windows, expected_windows.to(windows.dtype))
    return got


def test_one_call_is_the_three_ops_in_turn(backend):
    case = with_stages(with_snapshots(make_case(backend, [9, 2]), [[4], [1]], [[2], [-1]]))
    bare = {name: x for name, x in case.items() if name not in (*CONV, *NORM)}
    tables = ("state_indices", "cu_seqlens", "has_initial_states")
    rows = {name: x for name, x in case.items() if name in tables or "snapshot" in name}
    windows, raw = case["conv_pool"].clone(), torch.cat([case[x] for x in "qkv"], 1).flatten(1)
    qkv = causal_conv_prefill(raw, case["conv_weight"], conv_pool=windows, **rows)
    out, pool = run(bare | dict(zip("qkv", qkv.view(-1, 3, 1, 128).unbind(1), strict=True)))
    out = gated_rms_norm(out, case["output_gate"], case["norm_weight"])
    assert all(map(same_bits, run(case), (out, pool))) and same_bits(case["conv_pool"], windows)


@pytest.mark.parametrize("bound", [-5.0, pytest.param(None, marks=pytest.mark.gpu)])
@pytest.mark.emulated
def test_windows_follow_the_states(tuned_backend, bound):
    """Fresh, resumed, shared, empty and padding rows, some shorter than the window."""
    case = with_stages(make_case(tuned_backend, [37, 1, 2, 0, 2, 0, 4], spare_slots=8))
    device = tuned_backend.device
    case["state_indices"][6] = -1
    case["has_initial_states"][[1, 5]] = False
    case["initial_state_indices"] = indices([6, 5, 7, 7, -1, 1, 0], device)
    for pool in ("state_pool", "conv_pool"):
        case[pool][[5, 4, 3, 2, 1]] = math.nan
    for name in (*PER_TOKEN, "output_gate"):
        case[name][-4:] = math.nan
    positions = [[2, 0, 18], [1, 2, -1], [1, 0, 0], *[[0, 0, 0]] * 4]
    slots = [[8, 9, 10], [11, 14, 14], [12, -1, -1], [13, -1, -1], *[[-1] * 3] * 2, [14, -1, -1]]
    out, _ = check(with_snapshots(case, positions, slots) | {"lower_bound": bound})
    assert (out[-4:] == 0).all()


def test_long_rows_whole_and_cut(hopper):
    case = with_stages(make_case(hopper, [100, 370], gates="slow", spare_slots=2))
    for piece in (32, 150, 200):
        with cut_every(piece):
            check(with_snapshots(case, [[99], [65]], [[2], [3]]))


def test_cut_rows_may_overwrite_their_output_gates(hopper):
    case = with_stages(make_case(hopper, [21, 150]))
    pools = {name: case[name].clone() for name in ("state_pool", "conv_pool")}
    gate = case["output_gate"].clone()
    with cut_every(64):
        kda_prefill(**case | pools | {"output_gate": gate, "out": gate})
        assert same_bits(gate, run(case)[0])


def test_nan_stays_in_its_own_cut_row(hopper):
    case = with_stages(make_case(hopper, [70, 75, 67]))
    with cut_every(32):
        check_nan_stays_in_row_one(case, lambda x: run(x | {"conv_pool": x["conv_pool"].clone()}))


@pytest.mark.gpu
@pytest.mark.parametrize("bound", [-5.0, None])
@pytest.mark.parametrize(("lengths", "heads"), [([4099], 6), ([700, 1, 2, 1333, 64], 48)], ids=str)
def test_serving_sizes_repeat_bit_for_bit(tuned_backend, lengths, heads, bound):
    if tuned_backend.tier is Tier.REFERENCE:
        pytest.skip("it is the oracle")
    case = with_stages(make_case(tuned_backend, lengths, heads=heads)) | {"lower_bound": bound}
    windows = case["conv_pool"].clone()
    first = check(case)
    for _ in range(20):
        assert all(map(same_bits, run(case | {"conv_pool": windows.clone()}), first))


@pytest.mark.gpu
@pytest.mark.parametrize("absent", [CONV, NORM], ids=["norm", "conv"])
def test_one_stage_alone(tuned_backend, absent):
    check(with_stages(make_case(tuned_backend, [250, 3])) | dict.fromkeys(absent))


@pytest.mark.emulated
def test_gdn_heads_share_their_keys_windows(tuned_backend):
    case = make_case(tuned_backend, [20, 2], heads=4)
    case |= {x: case[x][:, :2] for x in "qk"} | {"lower_bound": None, "gate_activation": "silu"}
    case |= {"g": case["g"][..., 0].contiguous(), "dt_bias": case["dt_bias"][::128].contiguous()}
    check(with_stages(case) | {"norm_eps": 1e-3})


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.emulated
def test_windows_are_slices_of_wider_ones(tuned_backend, transposed):
    case = with_stages(make_case(tuned_backend, [19, 2]))
    wide = torch.cat([case["conv_pool"], torch.full_like(case["conv_pool"], 7)], dim=2)
    wide = wide.mT.contiguous().mT if transposed else wide
    weights = {x: case[x].to(tuned_backend.dtype) for x in ("conv_weight", "norm_weight")}
    check(case | weights | {"conv_pool": wide[..., :3]})
    assert (wide[..., 3:] == 7).all()


@pytest.mark.parametrize("taps", [2, 3])
def test_shorter_convolutions(hopper, taps):
    check(with_stages(make_case(hopper, [19, 1]), taps))


@pytest.mark.parametrize(("size", "taps"), [(6, 4), (48, 5)])
def test_any_even_head_size_and_any_width_run_somewhere(size, taps):
    backend = Backend(Tier.REFERENCE, torch.device("cpu"), torch.float32)
    check(with_stages(make_case(backend, [9, 2], heads=2, size=size), taps))


@pytest.mark.parametrize("spare", [pytest.param(1, marks=pytest.mark.gpu), 4])
@pytest.mark.emulated
def test_rows_off_16_byte_bounds_change_neither_the_tier_nor_a_bit(tuned_backend, spare):
    case = with_stages(make_case(tuned_backend, [20, 3], heads=2))
    names = ("q", "k", "v", "g", "output_gate", "out")
    merged = torch.cat([*(case.get(x, case["v"]).flatten(1) for x in names), case["beta"]], dim=1)
    merged = torch.nn.functional.pad(merged, (spare, 6))
    views = merged[:, spare : spare + 6 * 256].unflatten(1, (6, 2, 128)).unbind(1)
    pools = {name: case[name].clone() for name in ("state_pool", "conv_pool")}
    with record_tiers() as taken:
        out = kda_prefill(**case | pools | dict(zip(names, views, strict=True)))
    assert taken["kda_prefill"] == {tuned_backend.tier}
    assert all(map(same_bits, (out, pools["state_pool"]), run(case)))
    assert same_bits(pools["conv_pool"], case["conv_pool"])


def test_decode_continues_where_prefill_ended(backend):
    case = with_stages(make_case(backend, [6]))
    pools = {name: case[name].clone() for name in ("state_pool", "conv_pool")}
    expected = kda_prefill(**case | pools)
    tokens = (*PER_TOKEN, "output_gate")
    prompt = {x: case[x][:5] for x in tokens} | {"cu_seqlens": indices([0, 5], backend.device)}
    kda_prefill(**case | prompt)
    del case["cu_seqlens"], case["has_initial_states"]
    out = kda_decode(**case | {x: case[x][5:] for x in tokens})
    assert relative_error(out, expected[5:]) < 0.01
    assert same_bits(case["conv_pool"], pools["conv_pool"])
