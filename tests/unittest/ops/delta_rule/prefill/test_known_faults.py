"""Kinds of fault reported in other KDA and GDN prefill kernels, each with its right value."""

import dataclasses
import math

import pytest
import torch

from tests.layouts import far_apart
from tests.numerics import relative_error, same_bits
from tests.prefill_cases import (
    BFLOAT16_EPSILON,
    PER_TOKEN,
    TOLERANCE,
    assert_matches,
    check,
    check_nan_stays_in_row_one,
    exact,
    indices,
    make_case,
    make_probe,
    offsets,
    one_row,
    probe_trace,
    run,
    run_in_place,
    through_the_gate,
    with_raw_gates,
    with_snapshots,
)

pytestmark = pytest.mark.emulated


def near(value, backend, chunked=BFLOAT16_EPSILON):
    """Single values: float32's accuracy on the token loop, bfloat16's on a chunked kernel."""
    return pytest.approx(value, rel=1e-5 if backend.dtype == torch.float32 else chunked, abs=1e-5)


@pytest.fixture(params=["log decay", "bounded", "softplus", "gdn"])
def gated(request):
    """Put a probe's decays in each form that has its own code. A bound must allow them."""

    def convert(case):
        if request.param == "log decay":
            return case
        bound = -5.0 if request.param == "bounded" else None
        if bound and case["g"].min() < bound:
            bound = 2 * case["g"].min().item()
        return through_the_gate(case, bound, per_head=request.param == "gdn")

    return convert


@pytest.fixture(params=["kda", "gdn"])
def as_model(request):
    """Leave a call as it is, or give each head the gate of its first channel."""

    def convert(case):
        if request.param == "kda":
            return case
        bias = case.get("dt_bias")
        bias = None if bias is None else bias[::128].contiguous()
        return case | {"g": case["g"][..., 0].contiguous(), "dt_bias": bias}

    return convert


def final_s(case):
    return run(case)[1][0, 0, 0, 0].item()


def repeated_key(backend, tokens, x=1.0):
    return with_raw_gates(make_probe(backend, [x, -x] * (tokens // 2), g=-12.0, beta=8.0), -5.0)


@pytest.mark.parametrize("tokens", [64, 160, pytest.param(16384, marks=pytest.mark.gpu)])
def test_repeated_key_does_not_break_the_triangular_inverse(tuned_backend, tokens, as_model):
    case = as_model(repeated_key(tuned_backend, tokens))
    out, pool = run(case)
    expected = [0.99966] + [-0.99933, 0.99933] * (tokens // 2)
    # An output here is what is left of terms twice its size, each rounded to bf16. Measured on an
    # H100, Hopper / Triton: the worst of 16,384 is 1.05% / 0.61% off, and the whole 0.27% / 0.39%.
    trace, expected = probe_trace(out), expected[:tokens]
    assert trace == near(expected, tuned_backend, 1.5 * BFLOAT16_EPSILON)
    assert relative_error(torch.tensor(trace), torch.tensor(expected)) < 0.005
    assert pool[0, 0, 0, 0].item() == near(-0.99933, tuned_backend)


@pytest.mark.parametrize("x", [1.25, 1.75])
def test_repeated_key_leaves_an_accurate_state(tuned_backend, x, as_model):
    case = as_model(repeated_key(tuned_backend, 160, x))
    assert final_s(case) == near(-0.99933 * x, tuned_backend)


def test_repeated_key_does_not_add_up_the_inverses_rounding(tuned_backend, as_model):
    """A beta of 0.88 is inexact in bf16. An inverse held in bf16 alone leaves the state 5% off."""
    case = with_raw_gates(make_probe(tuned_backend, [0] * 160, g=-12.0, beta=2.0), -5.0)
    case["v"].copy_(torch.randn(case["v"].shape, generator=torch.Generator().manual_seed(0)))
    case = as_model(case)
    assert relative_error(run(case)[1][0], exact(case)[1][0]) < 0.02


@pytest.mark.parametrize("bound", [-5.0, None])
def test_repeated_key_does_not_add_up_the_decayed_keys_rounding(tuned_backend, bound):
    """Slow decays round away alike in every chunk, which leaves this state 12% off or more."""
    case = make_case(tuned_backend, [768], gates="slow") | {"lower_bound": bound}
    case["k"][:], case["v"][::2], case["v"][1::2] = case["k"][0].clone(), 1, -1
    case["g"].zero_(), case["beta"].fill_(2.2)
    assert relative_error(run(case)[1][0], exact(case)[1][0]) < 0.06


@pytest.mark.parametrize("size", [3e4, 3e-7])
def test_a_float32_state_is_not_cut_to_float16s_range(backend, size):
    case = make_case(dataclasses.replace(backend, dtype=torch.float16), [40], gates="slow")
    case["state_pool"] *= size / 0.3
    # The scale keeps the true outputs within float16.
    case |= {"v": case["v"] * (size > 1), "scale": 100 / size}
    check(case, TOLERANCE[torch.float16])


@pytest.mark.parametrize("A_log", [-math.inf, -200.0, -88.0, 88.0, 200.0])
@pytest.mark.parametrize("bound", [-5.0, None])
def test_a_short_chunks_padding_never_decays(tuned_backend, A_log, bound, as_model):
    case = as_model(make_case(tuned_backend, [20], gates="fast")) | {"lower_bound": bound}
    case["A_log"].fill_(A_log)
    check(case)


@pytest.mark.parametrize("form", ["bounded", "softplus", "log decay", "float32 log decay"])
def test_a_nan_gate_reaches_its_own_request_and_no_other(tuned_backend, form, as_model):
    case = as_model(make_case(tuned_backend, [5, 20, 6]))
    case["lower_bound"] = -5.0 if form == "bounded" else None
    if "log decay" in form:
        g = -case["g"].abs()
        case |= {"g": g.float() if "32" in form else g, "use_gate_in_kernel": False}
    clean_out, clean_pool = run(case)
    case["g"][8].view(-1)[0] = math.nan
    out, pool = run(case)
    assert out[8:25].isnan().all() and pool[1].isnan().any()
    assert same_bits(out[:5], clean_out[:5]) and same_bits(out[25:], clean_out[25:])
    assert same_bits(pool[[0, 2, 3]], clean_pool[[0, 2, 3]])


def test_a_huge_state_is_gone_after_a_huge_decay(tuned_backend, gated):
    out, _ = run(gated(make_probe(tuned_backend, [2] * 20, g=-2048.0, start=1e8)))
    assert probe_trace(out) == near([1] * 20, tuned_backend)


def test_huge_decay_does_not_meet_its_inverse(tuned_backend, gated):
    out, _ = run(gated(make_probe(tuned_backend, [2] * 64, g=-2048.0)))
    assert probe_trace(out) == near([1] * 64, tuned_backend)


def test_decay_at_the_bound_does_not_overflow(tuned_backend, gated):
    out, pool = run(gated(make_probe(tuned_backend, [2] * 64, g=-5.0)))
    assert probe_trace(out)[2:] == near([1.00338] * 62, tuned_backend)
    assert pool[0, 0, 0, 0].item() == near(1.00338, tuned_backend)


def test_slow_decay_survives_after_huge_decay(tuned_backend, gated):
    g, beta = [-2048.0] * 32 + [-(2**-9)] * 32, [0.5] * 32 + [0.0] * 32
    out, pool = run(gated(make_probe(tuned_backend, [2] * 64, g=g, beta=beta)))
    assert probe_trace(out)[32:] == near([math.exp(-t / 512) for t in range(1, 33)], tuned_backend)
    assert pool[0, 0, 0, 0].item() == near(0.93941, tuned_backend)


@pytest.mark.parametrize(("bound", "s"), [(-5.0, 0.082085), (None, 0.5)])
def test_bound_selects_a_formula_and_is_no_clamp(tuned_backend, bound, s, as_model):
    case = with_raw_gates(make_probe(tuned_backend, [2], beta=-30.0, start=1.0), bound)
    assert final_s(as_model(case)) == near(s, tuned_backend)


@pytest.mark.parametrize(
    ("tokens", "s"), [(256, 0.984496), pytest.param(4096, 0.778801, marks=pytest.mark.gpu)]
)
def test_slow_channels_still_forget(tuned_backend, gated, tokens, s):
    case = gated(make_probe(tuned_backend, [2] * tokens, g=-(2**-14), beta=0.0, start=1.0))
    assert final_s(case) == pytest.approx(s, rel=2e-4)


def test_a_bf16_pool_rounds_a_prompts_state_only_once(tuned_backend):
    case = make_probe(tuned_backend, [2] * 256, g=-(2**-16), beta=0.0, start=1.0)
    # exp(-2^-8) is just above this bf16 value. Rounding after each chunk would leave 1.
    assert final_s(case | {"state_pool": case["state_pool"].bfloat16()}) == 1 - 2**-8


@pytest.mark.parametrize(
    "lengths",
    [[63, 0, 65, 28, 1], *(pytest.param(x, marks=pytest.mark.gpu) for x in ([1500], [8191, 1]))],
    ids=str,
)
def test_partial_and_empty_sequences_beside_nan_rows(tuned_backend, lengths, as_model):
    case = as_model(make_case(tuned_backend, lengths))
    for name in PER_TOKEN:
        case[name] = torch.cat([case[name], torch.full_like(case[name][:70], math.nan)])
    check(case)


def test_nan_stays_in_its_own_sequence(tuned_backend):
    check_nan_stays_in_row_one(make_case(tuned_backend, [5, 7, 6]))


@pytest.mark.parametrize("heads", [3, *(pytest.param(h, marks=pytest.mark.gpu) for h in (6, 12))])
@pytest.mark.parametrize("padded", [True, False], ids=["padded", "odd pitch"])
def test_slices_of_one_projection_and_unaligned_indices(tuned_backend, heads, padded):
    case = make_case(tuned_backend, [20, 3], heads=heads)
    columns = [case[name].flatten(1) for name in PER_TOKEN]
    spare = case["beta"].new_zeros(23, -(heads + 1) % 8 if padded else 0)
    merged = torch.cat([*columns[:4], case["beta"][:, :1], columns[4], spare], dim=1)
    merged = merged if padded else torch.cat([merged, merged[:, :heads]], dim=1)
    width = heads * 128
    views = {
        name: merged[:, i * width : (i + 1) * width].view(-1, heads, 128)
        for i, name in enumerate("qkvg")
    }
    views["beta"] = merged[:, 4 * width + 1 : 4 * width + 1 + heads]
    for name in ("state_indices", "cu_seqlens", "has_initial_states"):
        views[name] = torch.cat([case[name][:1], case[name]])[1:]
    assert_matches(case, run(case | views), run(case), TOLERANCE[tuned_backend.dtype] / 4)


@pytest.mark.gpu
def test_repeats_agree_bit_for_bit(tuned_backend, as_model):
    if tuned_backend.device.type == "cpu":
        pytest.skip("a race needs a GPU")
    cases = [make_case(tuned_backend, [8192], heads=12, gates="slow", seed=i) for i in (0, 1)]
    cases = list(map(as_model, cases))
    first = [run(case) for case in cases]
    for repeat in range(100):
        assert all(map(same_bits, run(cases[repeat % 2]), first[repeat % 2]))


@pytest.mark.parametrize("slot", [2731, pytest.param(10923, marks=pytest.mark.gpu)])
def test_slot_offsets_past_32_bits(tuned_backend, slot):
    case = make_probe(tuned_backend, [2], heads=12)
    # On a CPU, the slots that are not touched are never backed by memory.
    pool = case["state_pool"] = case["state_pool"].new_empty(slot + 3, 12, 128, 128)
    pool[0], pool[slot:] = 7, 0
    case["has_initial_states"][0] = True
    case["state_indices"][0] = slot
    case["initial_state_indices"] = indices([slot + 1], pool.device)
    run_in_place(with_snapshots(case, [[1]], [[slot + 2]]))
    assert pool[[slot, slot + 2], :, 0, 0].flatten().tolist() == near([1] * 24, tuned_backend)
    assert (pool[0] == 7).all()


def test_token_offsets_past_32_bits(tuned_backend, as_model):
    case = as_model(make_case(tuned_backend, [3]))
    spread = far_apart(*(case[name] for name in (*PER_TOKEN, "v")))
    views = dict(zip((*PER_TOKEN, "out"), spread, strict=True))
    pool = case["state_pool"].clone()
    out = run_in_place(case | views | {"state_pool": pool})
    assert all(map(same_bits, (out, pool), run(case)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_scratch_offsets_past_32_bits(backend):
    """With 96 heads, the portable tier's scratch passes 2^31 elements at 50,000 tokens."""
    case = make_probe(backend, [1], heads=96)
    # Every token is the same row, so only the scratch and the output take memory.
    case |= {name: case[name].expand(58_300, *case[name].shape[1:]) for name in PER_TOKEN}
    out = run_in_place(case | {"cu_seqlens": offsets([58_300], backend.device)})
    trace = out[20:, :, 0].double() * math.sqrt(128)
    assert [trace.min().item(), trace.max().item()] == near([1, 1], backend)
    assert case["state_pool"][0, :, 0, 0].tolist() == near([1] * 96, backend)


@pytest.mark.gpu
def test_more_rows_times_heads_than_a_grid_axis_holds(tuned_backend):
    case = make_probe(tuned_backend, [2] * 683, heads=96)
    case["state_indices"] = indices([-1] * 682 + [0], tuned_backend.device)
    case |= {"cu_seqlens": offsets([1] * 683, tuned_backend.device), "has_initial_states": None}
    out, pool = run(case)
    assert pool[0, :, 0, 0].tolist() == near([1] * 96, tuned_backend)
    assert (out[:-1] == 0).all()


def test_one_token_prompt_in_a_recycled_slot(tuned_backend):
    case = make_probe(tuned_backend, [2])
    case["state_pool"].fill_(math.nan)
    _, pool = run(case)
    assert pool[0, 0, 0, 0].item() == near(1, tuned_backend)
    assert pool.count_nonzero() == 1


@pytest.mark.parametrize(("slots", "changed"), [([-1, 3], 3), ([0, -1], 0)])
def test_padding_does_not_wrap_and_slot_zero_is_real(tuned_backend, slots, changed):
    case = make_case(tuned_backend, [4, 4], spare_slots=3)
    _, pool = check(case | {"state_indices": indices(slots, tuned_backend.device)})
    assert [i for i in range(5) if not same_bits(pool[i], case["state_pool"][i])] == [changed]


def test_snapshots_are_filed_under_the_right_token_count(tuned_backend, as_model):
    case = as_model(make_probe(tuned_backend, [2] * 64 + [1] * 64 + [-8] * 2, slots=3))
    _, pool = run(with_snapshots(case, [[64, 128]], [[1, 2]]))
    assert pool[:, 0, 0, 0].tolist() == near([-5.75, 2, 1], tuned_backend)
    case["has_initial_states"][0] = True
    for source, position in ((1, 64), (2, 128)):
        resume = {"state_pool": pool, "initial_state_indices": indices([source], pool.device)}
        assert final_s(one_row(case, 0, position, 130) | resume) == near(-5.75, tuned_backend)


@pytest.mark.parametrize("tokens", [130, pytest.param(8194, marks=pytest.mark.gpu)])
def test_snapshots_keep_the_pools_precision(tuned_backend, tokens, as_model):
    case = as_model(make_probe(tuned_backend, [2] * tokens, beta=0.0, start=1 + 2**-12, slots=2))
    _, pool = run(with_snapshots(case, [[tokens - 2]], [[1]]))
    assert pool[:, 0, 0, 0].tolist() == pytest.approx([1 + 2**-12] * 2, abs=1e-5)
