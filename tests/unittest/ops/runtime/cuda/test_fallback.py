"""If its tuned kernel cannot be built, each op runs its portable one and says so once."""

import sys

import pytest
import torch

from tests.numerics import same_bits
from tests.op_calls import valid_calls
from trtllm_kimi.ops import KdaPrefillPlan, kda_decode, kda_prefill, kda_verify, mla_decode
from trtllm_kimi.ops.runtime import OpKernel
from trtllm_kimi.ops.runtime.cuda import compiler
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier, record_tiers

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def forget_kernels():
    for name in [name for name in sys.modules if ".hopper." in name]:
        for function in vars(sys.modules[name]).values():
            if hasattr(function, "cache_clear") and function.__module__ == name:
                function.cache_clear()


@pytest.fixture
def broken_compiler(monkeypatch):
    """NVRTC rejects a flag, as an old one would. A CPU passes for a Hopper GPU."""
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    monkeypatch.setattr(compiler, "_FLAGS", ("--no-such-flag",))
    monkeypatch.setattr(OpKernel, "runs_on", lambda kernel, device: True)
    forget_kernels()
    with force_tier(None):  # which hides the launches remembered so far
        yield
    forget_kernels()


@pytest.mark.parametrize(
    "op", [kda_prefill, kda_decode, kda_verify, mla_decode], ids=lambda op: op.__name__
)
def test_portable_kernel_runs_with_one_warning(broken_compiler, caplog, op):
    plan = {"plan": KdaPrefillPlan.build([3, 4], DEVICE)} if op is kda_prefill else {}
    call, again, portable = (valid_calls(DEVICE, torch.bfloat16)[op] for _ in range(3))
    with record_tiers() as taken:
        op(**call, **plan)
        op(**again, **plan)
    with force_tier(Tier.TRITON):
        op(**portable, **plan)

    assert taken[op.__name__] == set().union(*taken.values()) == {Tier.TRITON}
    [warning] = [message for message in caplog.messages if "falling back" in message]
    assert warning.startswith(f"{op.__name__}: falling back from the hopper kernel")
    assert "no-such-flag" in warning
    for name in call.keys() & {"out", "state_pool", "conv_pool"}:
        assert same_bits(call[name], portable[name]), name
