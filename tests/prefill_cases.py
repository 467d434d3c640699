"""Calls of `kda_prefill` as keyword dictionaries, and their results in float64."""

import itertools
import math

import pytest
import torch

from tests.numerics import raw_gate, relative_error, same_bits
from trtllm_kimi.ops.delta_rule.prefill import kda_prefill
from trtllm_kimi.ops.delta_rule.prefill.hopper.schedule import CUT, Cut
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

PER_TOKEN = ("q", "k", "v", "g", "beta")
FLAGS = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
# Relative L2 error of outputs and states, by activation dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 7e-3}
# Rounding errors then cancel less. Measured on an H100: 0.69% on Hopper, and 0.77% on Triton.
PARALLEL_KEYS_TOLERANCE = 9e-3
BFLOAT16_EPSILON = torch.finfo(torch.bfloat16).eps
# The range of dt_bias over a head's channels. Under K3's gate, the log decay a token is about
# -2.5 (fast), -2e-4 to -0.09 (slow), -5e-5 (very slow), or anything from -1e-5 to -5 (mixed).
GATE_BIASES = {"fast": (0, 0), "slow": (-10.5, -4.5), "very slow": (-12, -12), "mixed": (-13, 4)}


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths, device):
    return indices([0, *itertools.accumulate(lengths)], device)


def make_case(
    backend, lengths, *, heads=1, size=128, value_size=None, gates="mixed", spare_slots=1, seed=0
):
    """Return a call on raw random inputs. Rows resume from the first slots, in reverse order."""
    device, rows, tokens = backend.device, len(lengths), sum(lengths)
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, device=device)

    bias = torch.linspace(*GATE_BIASES[gates], size, device=device)
    sizes = dict.fromkeys("qkvg", size) | {"v": value_size or size}
    return {
        **{name: normal(tokens, heads, sizes[name]).to(backend.dtype) for name in sizes},
        "beta": normal(tokens, heads).to(backend.dtype),
        "state_pool": 0.3 * normal(rows + spare_slots, heads, sizes["v"], size),
        "state_indices": indices(range(rows - 1, -1, -1), device),
        "cu_seqlens": offsets(lengths, device),
        "has_initial_states": torch.ones(rows, dtype=torch.bool, device=device),
        "A_log": 0.1 * normal(heads),
        "dt_bias": bias.repeat(heads) + 0.1 * normal(heads * size),
        "lower_bound": -5.0,
    }


def make_probe(backend, x, *, g=0.0, beta=0.5, start=None, heads=1, slots=1):
    """Return a call with q = k = e0 and v = x e0, which moves s = S[0][0] towards each x."""
    device, tokens = backend.device, len(x)
    e0 = torch.zeros(tokens, heads, 128, dtype=backend.dtype, device=device)
    e0[..., 0] = 1
    g = torch.as_tensor(g, device=device).view(-1, 1, 1).expand(e0.shape).contiguous()
    beta = torch.as_tensor(beta, device=device).view(-1, 1).expand(tokens, heads).contiguous()
    pool = torch.zeros(slots, heads, 128, 128, device=device)
    pool[0, :, 0, 0] = start or 0.0
    return {
        "q": e0,
        "k": e0,
        "v": e0 * torch.tensor(x, dtype=backend.dtype, device=device).view(-1, 1, 1),
        "g": g.to(backend.dtype),
        "beta": beta.to(backend.dtype),
        "state_pool": pool,
        "state_indices": indices([0], device),
        "cu_seqlens": offsets([tokens], device),
        "has_initial_states": torch.tensor([start is not None], device=device),
        "lower_bound": -5.0 if g.min() >= -5 else None,
        "use_gate_in_kernel": False,
        "use_beta_sigmoid_in_kernel": False,
    }


def probe_trace(out):
    """Return s after each token of a probe."""
    return (out[:, 0, 0].double() * math.sqrt(128)).tolist()


def with_raw_gates(case, lower_bound):
    """Return the probe with its g and beta taken as raw values."""
    A_log = torch.zeros(case["v"].shape[1], device=case["v"].device)
    return case | dict.fromkeys(FLAGS, True) | {"A_log": A_log, "lower_bound": lower_bound}


def through_the_gate(case, lower_bound, per_head=False):
    """Return a probe whose log decays come from raw values, as in serving; `per_head` for GDN.

    The slowest comes from `dt_bias` alone, so that rounding g to 16 bits does not move it.
    """
    raw = raw_gate(case["g"][..., 0] if per_head else case["g"], lower_bound)
    return case | {
        "g": (raw - raw.min()).to(case["g"].dtype),
        "A_log": raw.new_zeros(raw.shape[1]),
        "dt_bias": raw.min().repeat(raw[0].numel()),
        "lower_bound": lower_bound,
        "use_gate_in_kernel": True,
    }


def with_snapshots(case, positions, slots):
    device = case["v"].device
    return case | {
        "snapshot_positions": indices(positions, device),
        "snapshot_indices": indices(slots, device),
    }


def cut_every(tokens):
    """Have the Hopper tier cut rows into pieces, whatever its cost model says."""
    return CUT.override(Cut(tokens, 2))


def one_row(case, row, start, stop):
    """Return the call for one row alone, on the packed tokens from `start` to `stop`."""
    return case | {
        **{name: case[name][start:stop] for name in PER_TOKEN},
        **{name: case[name][row : row + 1] for name in ("state_indices", "has_initial_states")},
        "cu_seqlens": offsets([stop - start], case["v"].device),
    }


def run_in_place(case):
    """Return the output, or skip the test if the tuned kernel is forced and refuses the call."""
    try:
        return kda_prefill(**case)
    except ValueError as error:
        if "the forced hopper kernel refuses" in str(error):
            pytest.skip(str(error))
        raise


def run(case):
    """Return the output and the new pool. The output starts as NaN; the case is left as it was."""
    pool = case["state_pool"].clone()
    out = case["v"].new_full(case["v"].shape, math.nan)
    return run_in_place(case | {"state_pool": pool, "out": out}), pool


def exact(case):
    """Return what `run` should, from the token loop in float64."""
    with force_tier(Tier.REFERENCE):
        return run(case | {name: case[name].double() for name in (*PER_TOKEN, "state_pool")})


def assert_matches(case, got, expected, tolerance=None):
    """Compare each sequence's output and each slot, so that a long one cannot hide a short one."""
    (out, pool), (expected_out, expected_pool) = got, expected
    tolerance = tolerance or TOLERANCE[out.dtype]
    for start, stop in itertools.pairwise([0, *case["cu_seqlens"].tolist(), len(out)]):
        error = relative_error(out[start:stop], expected_out[start:stop])
        assert error < tolerance, f"tokens {start} to {stop} are off by {error}"
    for slot, before in enumerate(case["state_pool"]):
        if same_bits(before.to(expected_pool.dtype), expected_pool[slot]):
            assert same_bits(pool[slot], before), f"slot {slot} should be untouched"
        else:
            limit = max(tolerance, TOLERANCE[pool.dtype])
            error = relative_error(pool[slot], expected_pool[slot])
            assert error < limit, f"slot {slot} is off by {error}"


def check(case, tolerance=None):
    """Run the case, hold it to the float64 result, and return the output and the new pool."""
    got = run(case)
    assert_matches(case, got, exact(case), tolerance)
    return got


def check_nan_stays_in_row_one(case, run=run):
    """Fill the second row's tokens with NaN. No other output or slot may change by a bit."""
    start, stop = case["cu_seqlens"][1:3].tolist()
    clean_out, clean_pool = run(case)
    for name in PER_TOKEN:
        case[name][start:stop] = math.nan
    out, pool = run(case)
    others = [slot for slot in range(len(pool)) if slot != case["state_indices"][1]]
    assert out[start:stop].isnan().any()
    assert same_bits(out[:start], clean_out[:start]) and same_bits(out[stop:], clean_out[stop:])
    assert same_bits(pool[others], clean_pool[others])
