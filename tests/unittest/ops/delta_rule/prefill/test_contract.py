"""Each tier of kda_prefill against the token loop in float64, one part of the contract a test."""

import dataclasses
import itertools
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.numerics import relative_error, same_bits
from tests.prefill_cases import (
    FLAGS,
    PER_TOKEN,
    TOLERANCE,
    assert_matches,
    check,
    exact,
    indices,
    make_case,
    offsets,
    run,
    run_in_place,
    with_snapshots,
)
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, chunk_table, tuning

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("gates", ["fast", "slow", "mixed"])
@pytest.mark.parametrize("bound", [-5.0, None], ids=["bounded", "softplus"])
def test_ragged_batch(tuned_backend, gates, bound):
    check(make_case(tuned_backend, [131, 1], gates=gates) | {"lower_bound": bound})


@pytest.mark.parametrize("bound", [0.0, -0.5, -40.0, -3000.0])
def test_any_bound(tuned_backend, bound):
    check(make_case(tuned_backend, [63]) | {"lower_bound": bound})


def test_softplus_gate_with_decays_in_the_thousands(tuned_backend):
    case = make_case(tuned_backend, [70]) | {"lower_bound": None}
    check(case | {"A_log": case["A_log"] + 6})


@pytest.mark.parametrize("flags", list(itertools.product([True, False], repeat=3)), ids=str)
def test_flags_move_the_preamble_without_changing_the_result(tuned_backend, flags):
    raw = make_case(tuned_backend, [40], heads=2)
    case = raw | dict(zip(FLAGS, flags, strict=True))
    normalise, gate, squash = flags
    if not normalise:
        case |= {x: F.normalize(raw[x].float(), dim=-1).to(raw[x].dtype) for x in "qk"}
    if not gate:
        biased = raw["g"] + raw["dt_bias"].view(2, 128)
        case["g"] = -5 * torch.sigmoid(raw["A_log"].exp()[:, None] * biased)
    if not squash:
        case["beta"] = raw["beta"].float().sigmoid()
    assert_matches(raw, run(case), exact(raw))


def test_unnormalised_rows_keep_their_lengths(tuned_backend):
    case = make_case(tuned_backend, [70]) | {"use_qk_l2norm_in_kernel": False, "scale": 0.01}
    check(case | {"q": 300 * case["q"], "k": 0.05 * case["k"]})


@pytest.mark.parametrize(("keys", "values"), [(32, 32), (64, 64), (256, 256), (64, 128)])
def test_head_sizes(tuned_backend, keys, values):
    check(make_case(tuned_backend, [70], size=keys, value_size=values))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("values", [32, 64, 128, 256])
@pytest.mark.parametrize("keys", [32, 64, 128, 256])
def test_every_tile_shape_on_the_gpu(backend, keys, values, dtype):
    """A compiler's faults come and go with tile shapes: see tests/machine_code.py."""
    check(make_case(dataclasses.replace(backend, dtype=dtype), [70], size=keys, value_size=values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_activation_dtypes(tuned_backend, dtype):
    check(make_case(dataclasses.replace(tuned_backend, dtype=dtype), [70]))


@pytest.mark.parametrize("gate_per_head", [True, False])
def test_grouped_heads_equal_their_expanded_copies(tuned_backend, gate_per_head):
    case = make_case(tuned_backend, [40], heads=4, gates="slow")
    case |= {x: case[x][:, :2] for x in "qk"}
    expanded = case | {x: case[x].repeat_interleave(2, dim=1) for x in "qk"}
    if gate_per_head:
        g, bias = case["g"][..., 0].contiguous(), case["dt_bias"][127::128].contiguous()
        case |= {"g": g, "dt_bias": bias, "lower_bound": None}
        expanded |= {
            "g": g[..., None].repeat(1, 1, 128),
            "dt_bias": bias.repeat_interleave(128),
            "lower_bound": None,
        }
    assert_matches(case, run(case), exact(expanded))


def test_dtypes_that_a_host_passes(tuned_backend):
    case = make_case(tuned_backend, [40, 3])
    case |= {x: case[x].long() for x in ("cu_seqlens", "state_indices")}
    case |= {x: case[x].to(tuned_backend.dtype) for x in ("A_log", "dt_bias")}
    check(case | {"beta": case["beta"].float()})


def test_without_dt_bias(tuned_backend):
    check(make_case(tuned_backend, [20]) | {"dt_bias": None})


def test_bfloat16_pool(tuned_backend):
    case = with_snapshots(make_case(tuned_backend, [70, 0]), [[33], [0]], [[2], [-1]])
    case["state_pool"][0] = math.nan
    check(case | {"state_pool": case["state_pool"].bfloat16()})


def test_pool_and_output_with_gaps_between_rows(tuned_backend):
    case = make_case(tuned_backend, [20, 5], heads=2)
    layers = torch.stack([case["state_pool"]] * 2, dim=1)
    outputs = case["v"].new_full((25, 2, 2, 128), 7)
    out = run_in_place(case | {"state_pool": layers[:, 1], "out": outputs[:, 1]})
    assert_matches(case, (out, layers[:, 1]), exact(case))
    assert out.data_ptr() == outputs[:, 1].data_ptr()
    assert same_bits(layers[:, 0], case["state_pool"]) and (outputs[:, 0] == 7).all()


@pytest.mark.parametrize("flags", [None, [False, True, False, True]], ids=["all", "some"])
def test_fresh_rows_never_read_their_slots(tuned_backend, flags):
    case = make_case(tuned_backend, [5, 6, 0, 0])
    case["has_initial_states"] = flags and torch.tensor(flags, device=tuned_backend.device)
    case["state_pool"][[3, 1] if flags else [3, 2, 1, 0]] = math.nan
    _, pool = check(case)
    assert (pool[1] == 0).all()


def test_padding_rows_give_zeros_and_touch_nothing(tuned_backend):
    case = make_case(tuned_backend, [5, 70, 6])
    case["state_indices"] = indices([-1, 4, 2], tuned_backend.device)
    case["v"][:75] = math.nan
    out, pool = run(with_snapshots(case, [[2], [64], [9]], [[0], [1], [3]]))
    assert (out[:75] == 0).all() and out[75:].isfinite().all()
    assert same_bits(pool[[0, 1, 3]], case["state_pool"][[0, 1, 3]])


def test_rows_may_share_a_dummy_slot(tuned_backend):
    case = make_case(tuned_backend, [5, 6, 7])
    case["state_indices"] = indices([3, 1, 3], tuned_backend.device)
    (out, pool), (expected_out, expected_pool) = run(case), exact(case)
    assert relative_error(out[5:11], expected_out[5:11]) < TOLERANCE[out.dtype]
    assert relative_error(pool[1], expected_pool[1]) < TOLERANCE[out.dtype]
    assert same_bits(pool[[0, 2]], case["state_pool"][[0, 2]])


@pytest.mark.parametrize("bounds", [[0, 9], [70, 75], [0, 0], [0]], ids=str)
def test_tokens_of_no_sequence_give_zeros(tuned_backend, bounds):
    case = make_case(tuned_backend, [150])
    case |= {x: case[x][: len(bounds) - 1] for x in ("state_indices", "has_initial_states")}
    out, _ = check(case | {"cu_seqlens": indices(bounds, tuned_backend.device)})
    assert (out[: bounds[0]] == 0).all() and (out[bounds[-1] :] == 0).all()


def test_call_without_tokens_still_zeroes_fresh_rows(tuned_backend):
    case = make_case(tuned_backend, [0, 0])
    case["has_initial_states"][0] = False
    _, pool = check(case)
    assert (pool[1] == 0).all()


def test_rows_resume_from_a_shared_source(tuned_backend):
    case = make_case(tuned_backend, [3, 70, 0, 4, 5])
    case["initial_state_indices"] = indices([5, 5, 5, 1, -1], tuned_backend.device)
    case["state_pool"][[4, 3, 2, 0]] = math.nan
    _, pool = check(case)
    assert same_bits(pool[2], case["state_pool"][5])


def test_snapshots_at_any_positions_in_any_order(tuned_backend):
    case = make_case(tuned_backend, [100, 0, 9], spare_slots=9)
    positions = [[77, 0, 100, 64, 77], [0, 1, -1, 0, 0], [10, 3, 3, 5, -4]]
    slots = [[3, 4, 5, 6, 7], [8, 9, 9, -1, 12], [9, 10, -1, 99, 9]]
    _, pool = check(with_snapshots(case, positions, slots))
    assert same_bits(pool[4], case["state_pool"][2]) and same_bits(pool[5], pool[2])


@pytest.mark.parametrize("snapshots", [False, True])
def test_plan(tuned_backend, snapshots):
    lengths = [65, 0, 3]
    case = make_case(tuned_backend, [65, 0, 70])
    case["cu_seqlens"] = offsets(lengths, tuned_backend.device)
    if snapshots:
        case = with_snapshots(case, [[9], [0], [0]], [[3], [-1], [-1]])
    check(case | {"plan": KdaPrefillPlan.build(lengths, tuned_backend.device)})


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_small_tiles_of_the_portable_kernels(backend, planned):
    plan = KdaPrefillPlan.build([1, 97], backend.device) if planned else None
    with tuning.PORTABLE.override(tuning.PortableConfig(32, 64, 2, 64, 4, 2)):
        check(make_case(backend, [1, 97]) | {"plan": plan})


def test_chunk_table():
    assert chunk_table([129, 0, 64, 1]).tolist() == [[0, 0], [0, 1], [0, 2], [2, 0], [3, 0]]
    assert chunk_table([]).shape == (0, 2)
    with pytest.raises(ValueError, match="negative"):
        chunk_table([3, -1])


def test_inputs_are_left_unchanged(tuned_backend):
    case = make_case(tuned_backend, [20])
    before = [case[name].clone() for name in PER_TOKEN]
    run(case)
    assert all(same_bits(case[name], x) for name, x in zip(PER_TOKEN, before, strict=True))


def test_documented_example_runs():
    page = (Path(__file__).parents[5] / "docs" / "ops.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert relative_error(names["pool"][1], names["pool"][0]) < TOLERANCE[names["dtype"]]
