"""What only the Hopper tier does: cutting sequences, its number ranges, and its build."""

import math
import random

import pytest

from tests.numerics import same_bits
from tests.prefill_cases import (
    check,
    cut_every,
    indices,
    make_case,
    make_probe,
    run,
    with_snapshots,
)
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan
from trtllm_kimi.ops.delta_rule.prefill.hopper import launch
from trtllm_kimi.ops.delta_rule.prefill.hopper.schedule import CUT, choose_cut
from trtllm_kimi.ops.runtime.cuda.compiler import compile_cubin

H100_SMS = 132


@pytest.mark.parametrize("lower_bound", [-5.0, None])
@pytest.mark.parametrize(
    "lengths",
    [[64], [160], [430], [5, 200, 0, 131, 70, 40]],
    ids=["one map", "four maps", "uneven pieces", "cut rows among whole ones"],
)
def test_cut_rows_with_snapshots(hopper, lengths, lower_bound):
    rows = len(lengths)
    case = make_case(hopper, lengths, gates="slow", spare_slots=3 * rows)
    positions = [[0, 64, length - 1] for length in lengths]
    slots = [[rows + 3 * row + entry for entry in range(3)] for row in range(rows)]
    with cut_every(32):
        check(with_snapshots(case, positions, slots) | {"lower_bound": lower_bound})


@pytest.mark.parametrize("lower_bound", [-5.0, None])
def test_whole_row_goes_round_the_ring_twice(hopper, lower_bound):
    case = with_snapshots(make_case(hopper, [405], gates="slow"), [[203]], [[1]])
    with cut_every(300):
        check(case | {"lower_bound": lower_bound})


def test_cut_row_that_starts_past_unowned_tokens(hopper):
    case = make_case(hopper, [256], heads=2, gates="slow")
    with cut_every(32):
        check(case | {"cu_seqlens": indices([70, 250], hopper.device)})


def test_maps_keep_a_decay_that_bfloat16_would_round_away(hopper):
    start = 1 + 2**-12
    case = make_probe(hopper, [0] * 256, g=-(2**-16), beta=0.0, start=start)
    with cut_every(32):
        _, pool = run(case)
    assert pool[0, 0, 0, 0].item() == pytest.approx(start * math.exp(-(2**-8)), rel=1e-5)


def test_a_plan_changes_no_bit(hopper):
    for lengths in ([40, 50], [10, 150]):
        case = make_case(hopper, lengths)
        with cut_every(32):
            planned = run(case | {"plan": KdaPrefillPlan.build(lengths, hopper.device)})
            assert all(map(same_bits, planned, run(case)))


@pytest.mark.parametrize("size", [2.0**-8, 2.0**20])
def test_inputs_of_any_size_under_the_fastest_decay(hopper, size):
    case = make_case(hopper, [40], gates="fast")
    case["g"].fill_(30)
    check(case | {name: case[name] * size for name in "qkv"})


@pytest.mark.parametrize("size", [2.0**-8, 2.0**20])
def test_inputs_of_any_size_under_any_decay(hopper, size):
    case = make_case(hopper, [40], gates="fast") | {"lower_bound": None}
    case["g"] *= 40
    check(case | {name: case[name] * size for name in "qkv"})


@pytest.mark.parametrize("size", [1e-16, 1e16])
def test_values_within_the_stated_range_keep_their_accuracy(hopper, size):
    case = make_case(hopper, [40])
    check(case | {name: case[name] * size for name in ("v", "state_pool")})


def test_more_snapshots_than_a_warp_has_lanes(hopper):
    """In any order, with repeated positions and unused entries, in a cut row and in a whole one."""
    draw, count = random.Random(0), 70
    case = make_case(hopper, [130, 40], gates="slow", spare_slots=2 * count)
    positions = [[draw.randint(-9, 150) for _ in range(count)], [16] * (count - 1) + [7]]
    slots = [[draw.choice([2 + row * count + i, -1]) for i in range(count)] for row in range(2)]
    with cut_every(32):
        check(with_snapshots(case, positions, slots))


def test_a_lone_long_prompt_fills_the_gpu():
    cut = choose_cut(8192, 1, 12, H100_SMS)
    assert (2 * cut.places(8192, 1) - 1) * 12 == H100_SMS


def test_sparse_tables_of_snapshots_take_no_great_scratch():
    facts = {"tokens": 8192, "rows": 8, "heads": 12, "blocks": H100_SMS}
    assert CUT.choose(**facts, snapshots=8 * 16) and not CUT.choose(**facts, snapshots=8 * 1024)


def test_cuts_only_where_blocks_would_idle():
    assert choose_cut(8192, 1, 96, H100_SMS) is None
    assert choose_cut(100, 1, 12, H100_SMS) is None
    cut = choose_cut(8192, 8, 12, H100_SMS)
    assert 1024 < cut.piece_tokens * cut.least_pieces < 4096


def test_places_stay_few():
    draw = random.Random(0)
    for _ in range(2000):
        tokens, rows = int(2 ** draw.uniform(0, 20)), draw.randint(1, 9)
        cut = choose_cut(tokens, rows, draw.choice([1, 2, 6, 12, 48]), H100_SMS)
        assert cut is None or 2 <= cut.places(tokens, rows) <= 32


@pytest.mark.parametrize(
    "variant",
    [
        (launch.Gate.RAW_BOUNDED, False, False, True, "sigmoid"),
        (launch.Gate.RAW_SOFTPLUS, True, True, False, None),
    ],
    ids=["k3", "gdn"],
)
def test_variant_builds_without_spills_or_serialised_wgmma(variant):
    pytest.importorskip("cuda.bindings")
    kernel = launch.chunks_kernel(*variant)
    _, log = compile_cubin(kernel.source, kernel.defines)
    assert " 0 bytes spill stores" in log, log
    assert "Used 128 registers" in log, log  # with fewer, a role would wait for ever for its share
    assert "(C75" not in log, log
