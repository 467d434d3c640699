import pytest
import torch

from tests.expert_cases import checkpoint, exact, routing
from tests.numerics import relative_error, same_bits
from trtllm_kimi.ops import Mxfp4Experts, routed_experts

pytestmark = pytest.mark.emulated

# bf16 rounds the activation, each expert's result and the sum, by 0.17% each.
LIMITS = {torch.bfloat16: 0.005, torch.float16: 0.0005, torch.float32: 1e-5}


def problem(backend, tokens=5, count=6, top_k=2, inner=64, hidden=128):
    tensors = checkpoint(count, inner, hidden, backend.device)
    x = torch.randn(tokens, hidden, generator=torch.Generator().manual_seed(1))
    return (
        tensors,
        x.to(backend.device, backend.dtype),
        *routing(tokens, count, top_k, backend.device),
    )


def run(tensors, *arguments, **options):
    return routed_experts(arguments[0], Mxfp4Experts.pack(*tensors), *arguments[1:], **options)


def assert_close(got, expected):
    assert relative_error(got, expected) < LIMITS[got.dtype]


@pytest.mark.parametrize(("inner", "hidden"), [(32, 32), (96, 160), (192, 256)])
def test_widths(tuned_backend, inner, hidden):
    case = problem(tuned_backend, count=4, inner=inner, hidden=hidden)
    assert_close(run(*case), exact(*case))


def test_activations(tuned_backend):
    case = problem(tuned_backend)
    assert_close(run(*case, activation="silu"), exact(*case, "silu"))
    assert_close(run(*case, situ_beta=0.5, situ_linear_beta=2.0), exact(*case, "situ", 0.5, 2.0))


def test_small_gates_keep_their_precision(tuned_backend):
    tensors, *rest = problem(tuned_backend)
    tensors[1] -= 14
    tensors[5] += 14
    assert_close(run(tensors, *rest), exact(tensors, *rest))


def test_foreign_ids_add_nothing_and_repeated_ones_count_twice(tuned_backend):
    tensors, x, ids, weights = problem(tuned_backend, top_k=3)
    ids[0], ids[1, 0], ids[2, 1], ids[3, 2], ids[4] = -1, 6, 2**32, -(2**32) + 1, 3
    weights[0], weights[1, 0], x[0] = torch.nan, torch.inf, torch.nan
    got = run(tensors, x, ids, weights, out=torch.full_like(x, torch.nan))
    assert not got[0].any()
    assert_close(got, exact(tensors, x, ids, weights))
    assert not run(tensors, x, torch.full_like(ids, -1), weights).any()


def test_expert_map(tuned_backend):
    tensors, x, _, weights = problem(tuned_backend, count=3)
    expert_map = torch.tensor([-1, 2, -1, 0, 1], dtype=torch.int32, device=x.device)
    ids = torch.tensor([[0, 1], [3, 4], [5, 4], [-1, 1], [2, 0]], device=x.device)
    local = torch.tensor([[-1, 2], [0, 1], [-1, 1], [-1, 2], [-1, -1]], device=x.device)
    got = run(tensors, x, ids, weights, expert_map=expert_map)
    assert_close(got, exact(tensors, x, local, weights))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float16])
def test_strides_and_dtypes(tuned_backend, weight_dtype):
    tensors, x, ids, weights = problem(tuned_backend)
    weights = weights.to(weight_dtype)
    wide = torch.full((5, 3, 128), torch.nan, dtype=x.dtype, device=x.device)
    wide[:, 0] = x
    run(tensors, wide[:, 0], ids.int().T.contiguous().T, weights.T.contiguous().T, out=wide[:, 2])
    assert same_bits(wide[:, 2], run(tensors, x, ids, weights))
    assert wide[:, 1].isnan().all()
    assert_close(wide[:, 2], exact(tensors, x, ids, weights))


def test_in_place(tuned_backend):
    tensors, x, ids, weights = problem(tuned_backend)
    expected = run(tensors, x, ids, weights)
    assert run(tensors, x, ids, weights, out=x) is x
    assert same_bits(x, expected)


def test_no_tokens(tuned_backend):
    assert run(*problem(tuned_backend, tokens=0)).shape == (0, 128)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_with_its_token(tuned_backend):
    tensors, x, ids, weights = problem(tuned_backend, count=2, hidden=96, inner=32)
    clean = run(tensors, x, ids, weights)
    x[1, 0], x[3, 95] = torch.nan, torch.nan
    got = run(tensors, x, ids, weights)
    assert got[[1, 3]].isnan().all()
    assert same_bits(got[::2], clean[::2])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scales_over_their_whole_range(tuned_backend):
    """Each row of the down projection has its own scale, so each column is judged alone."""
    tensors, x, ids, weights = problem(tuned_backend, tokens=8, count=2, hidden=256)
    x = x if tuned_backend.dtype == torch.bfloat16 else x.float()
    scales = torch.arange(256, device=x.device).clamp_max(254)[:, None]
    for shift, judged in ((-6, slice(24, 255)), (30, slice(0, 200))):
        moved = [
            *tensors[:3],
            tensors[3] + shift % 256,
            tensors[4],
            tensors[5].clone().copy_(scales),
        ]
        moved[1] = tensors[1] - (6 if shift < 0 else 0)
        got, expected = (
            run(moved, x, ids, weights, activation="silu"),
            exact(moved, x, ids, weights, "silu"),
        )
        sizes = expected.norm(dim=0)
        assert (
            relative_error((got / sizes)[:, judged], (expected / sizes)[:, judged])
            < LIMITS[x.dtype]
        )


@pytest.mark.parametrize("shift", [-100, 110])
def test_huge_and_tiny_scales_in_gate_and_up(tuned_backend, shift):
    tensors, x, ids, weights = problem(tuned_backend)
    x = (x if tuned_backend.dtype == torch.bfloat16 else x.float()) * 2.0**-shift
    tensors[1] += shift % 256
    tensors[3] += shift % 256
    assert_close(run(tensors, x, ids, weights), exact(tensors, x, ids, weights))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(5, 64)}, ValueError, r"x must have shape \[T, 128\]"),
        ({"experts": None}, TypeError, r"Mxfp4Experts\.pack"),
        ({"expert_ids": torch.zeros(5, 2)}, ValueError, "expert_ids must have dtype"),
        ({"expert_weights": torch.zeros(5, 3)}, ValueError, "expert_weights must have shape"),
        ({"activation": "gelu"}, ValueError, "'situ' or 'silu'"),
        ({"situ_beta": 0}, ValueError, "situ_beta must be positive"),
        ({"expert_map": torch.zeros(0, dtype=torch.int32)}, ValueError, "must not be empty"),
        ({"out": torch.zeros(5, 128).half()}, ValueError, "out must have dtype"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    ids, weights = routing(5, 6, 2)
    experts = Mxfp4Experts.pack(*checkpoint(6, 64, 128))
    good = {
        "x": torch.zeros(5, 128),
        "experts": experts,
        "expert_ids": ids,
        "expert_weights": weights,
    }
    with pytest.raises(error, match=message):
        routed_experts(**good | change)
