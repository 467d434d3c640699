"""A bad call gets one error that names the cause, and changes nothing."""

import logging
import math

import pytest
import torch

from tests.conftest import Backend
from tests.numerics import same_bits
from tests.prefill_cases import check, make_case
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.runtime.tiers import Tier

CPU = Backend(Tier.REFERENCE, torch.device("cpu"), torch.float32)
TABLE = torch.zeros(2, 1, dtype=torch.int32)

# The argument, how to spoil it, and what the error must say.
FAULTS = [
    ("q", lambda x: x[None], "q must have shape"),
    ("q", lambda x: x.int(), "q must have dtype"),
    ("q", lambda x: x.mT.contiguous().mT, "q must be contiguous"),
    ("k", lambda x: x[:-1], "k must have shape"),
    ("k", lambda x: x.to("meta"), "k must be on cpu"),
    ("v", lambda x: x.half(), "v must have dtype"),
    ("v", lambda x: x.repeat(1, 2, 1)[:, :3], "q's heads must divide v's"),
    ("g", lambda x: x[..., :8], "g must have shape"),
    ("g", lambda x: x[..., 0].contiguous(), "dt_bias must have shape"),
    ("beta", lambda x: x[..., None], "beta must have shape"),
    ("beta", lambda x: x.tolist(), "beta must be a tensor"),
    ("A_log", lambda x: None, "A_log is required"),
    ("A_log", lambda x: x.repeat(2), "A_log must have shape"),
    ("lower_bound", lambda x: 5.0, "lower_bound must be"),
    ("lower_bound", lambda x: math.nan, "lower_bound must be"),
    ("scale", lambda x: math.inf, "scale must be finite"),
    ("state_pool", lambda x: x.mT, "state_pool must be contiguous"),
    ("state_pool", lambda x: x.half(), "state_pool must have dtype"),
    ("state_pool", lambda x: x[:, :1], "state_pool must have shape"),
    ("state_pool", lambda x: x[:1].expand_as(x), "state_pool has overlapping rows"),
    ("state_indices", lambda x: x.float(), "state_indices must have dtype"),
    ("cu_seqlens", lambda x: x[:-1], "cu_seqlens must have shape"),
    ("cu_seqlens", lambda x: 2 * x, "cu_seqlens must ascend"),
    ("has_initial_states", lambda x: x.int(), "has_initial_states must have dtype"),
    ("initial_state_indices", lambda x: TABLE, "initial_state_indices must have shape"),
    ("snapshot_positions", lambda x: TABLE, "must be given together"),
    ("snapshot_indices", lambda x: TABLE, "must be given together"),
    ("plan", lambda x: [3, 4], "plan must be a KdaPrefillPlan"),
    ("plan", lambda x: KdaPrefillPlan.build([7], "cpu"), "plan is for 1 sequences"),
    ("plan", lambda x: KdaPrefillPlan.build([3, 5], "cpu"), "8 tokens in all"),
    ("plan", lambda x: KdaPrefillPlan((3, 4), TABLE.T), "chunk_indices must have shape"),
    ("out", lambda x: torch.empty(7, 2, 8), "out must have shape"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=[x[2] for x in FAULTS])
def test_error_names_the_cause(name, spoil, message):
    case = make_case(CPU, [3, 4], heads=2, size=16)
    before = case["state_pool"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        kda_prefill(**case | {name: spoil(case.get(name))})
    assert same_bits(case["state_pool"], before)


@pytest.mark.gpu
def test_odd_head_size_falls_back_and_says_so_once(caplog):
    case = make_case(Backend(Tier.TRITON, torch.device("cuda", 0), torch.bfloat16), [5], size=24)
    with caplog.at_level(logging.WARNING, "trtllm_kimi"):
        check(case)
        check(case)
    [reason] = [line for line in caplog.messages if "from the triton kernel" in line]
    assert "(24, 24)" in reason


@pytest.mark.parametrize("lengths", [7, [3, 4.5], [3, -4], "34"])
def test_plan_needs_whole_lengths(lengths):
    with pytest.raises((ValueError, TypeError), match="lengths must"):
        KdaPrefillPlan.build(lengths, "cpu")
