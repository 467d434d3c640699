import itertools

import pytest
import torch

from trtllm_kimi.ops.runtime.checks import check_rows, check_tensor, is_dense_from

FLOAT, CPU = (torch.float32,), torch.device("cpu")


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        ([[0.0] * 4], TypeError, "x must be a tensor, got list"),
        (torch.zeros(4), ValueError, r"x must have shape \[rows, 4\], got \[4\]"),
        (torch.zeros(2, 5), ValueError, r"x must have shape \[rows, 4\], got \[2, 5\]"),
        (torch.zeros(2, 4).half(), ValueError, "x must have dtype torch.float32, got .*16"),
        (torch.zeros(2, 4, device="meta"), ValueError, "x must be on cpu, got meta"),
        (torch.zeros(4, 2).T, ValueError, r"x must be contiguous from axis 1 .*strides \[1, 2\]"),
    ],
)
def test_error_names_the_argument_what_was_needed_and_what_arrived(argument, error, message):
    with pytest.raises(error, match=message):
        check_tensor("x", argument, ("rows", 4), FLOAT, CPU, dense_from=1)


@pytest.mark.parametrize("axis", range(3))
def test_density_agrees_with_pytorch_on_the_trailing_block(axis):
    block = torch.zeros(4, 4, 4)
    cuts = (slice(None), slice(1), slice(2), slice(None, None, 2))
    for index, order in itertools.product(
        itertools.product(cuts, repeat=3), itertools.permutations(range(3))
    ):
        view = block[index].permute(order)
        assert is_dense_from(view, axis) == view[(0,) * axis].is_contiguous(), (index, order)


@pytest.mark.parametrize(
    ("rows", "pitch", "overlaps"),
    [(3, 4, False), (3, 7, False), (1, 0, False), (0, 0, False), (3, 3, True), (3, 0, True)],
)
def test_rows_may_have_any_pitch_that_keeps_them_apart(rows, pitch, overlaps):
    pool = torch.zeros(32).as_strided((rows, 4), (pitch, 1))
    if overlaps:
        with pytest.raises(ValueError, match=f"pool has overlapping rows.* is {pitch} .* 4 elem"):
            check_rows("pool", pool, ("slots", 4), FLOAT)
    else:
        check_rows("pool", pool, ("slots", 4), FLOAT)
