"""However tokens are packed, cut or resumed, kda_prefill gives the token loop's result."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import HAS_GPU
from tests.numerics import same_bits
from tests.prefill_cases import (
    PER_TOKEN,
    assert_matches,
    check,
    exact,
    indices,
    make_case,
    one_row,
    run,
    run_in_place,
    with_snapshots,
)
from tests.properties import seeded

pytestmark = pytest.mark.emulated
LONGEST = 400 if HAS_GPU else 80
HEADS = 2 if HAS_GPU else 1
examples = seeded(quick=3, on_gpu=25)
lengths = st.sampled_from([65, 1, 0, 16, 17, 63, 64]) | st.integers(0, LONGEST)


@examples
@given(st.lists(lengths, min_size=1, max_size=4), st.data())
def test_any_batch_matches_and_leaves_other_slots_alone(tuned_backend, lengths, data):
    rows, device = len(lengths), tuned_backend.device
    case = make_case(tuned_backend, lengths, heads=HEADS, spare_slots=2 * rows)
    slots = data.draw(st.permutations(range(-1, 3 * rows + 1)))
    resumed = [data.draw(st.booleans()) for _ in lengths]
    case["state_indices"] = indices(slots[:rows], device)
    case["has_initial_states"] = torch.tensor(resumed, device=device)
    positions = [[data.draw(st.integers(-1, length + 1)) for _ in range(2)] for length in lengths]
    check(with_snapshots(case, positions, [slots[rows + 2 * i :][:2] for i in range(rows)]))


@examples
@given(st.lists(lengths, min_size=2, max_size=3))
def test_cutting_a_prompt_into_steps(tuned_backend, steps):
    case = make_case(tuned_backend, [sum(steps)], heads=HEADS)
    pool = case["state_pool"].clone()
    cuts = itertools.pairwise([0, *itertools.accumulate(steps)])
    outputs = [run_in_place(one_row(case, 0, *cut) | {"state_pool": pool}) for cut in cuts]
    assert_matches(case, (torch.cat(outputs), pool), exact(case))


@examples
@given(lengths, lengths)
def test_resuming_from_a_snapshot(tuned_backend, before, after):
    case = make_case(tuned_backend, [before + after], heads=HEADS)
    first = with_snapshots(case, [[before]], [[1]])
    out, pool = run(first)
    pool[0] = torch.nan
    resume = {"state_pool": pool, "initial_state_indices": indices([1], pool.device)}
    out[before:] = run_in_place(one_row(case, 0, before, before + after) | resume)
    assert_matches(case, (out, pool), exact(first))


@examples
@given(lengths, lengths, lengths)
def test_neighbours_do_not_change_a_bit(tuned_backend, left, length, right):
    case, other = (make_case(tuned_backend, [left, length, right], seed=i) for i in (0, 1))
    own = slice(left, left + length)
    for name in PER_TOKEN:
        other[name][own] = case[name][own]
    other["state_pool"][1] = case["state_pool"][1]
    out, pool = run(case)
    other_out, other_pool = run(case | {name: other[name] for name in (*PER_TOKEN, "state_pool")})
    assert same_bits(out[own], other_out[own]) and same_bits(pool[1], other_pool[1])
