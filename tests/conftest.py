"""Markers and fixtures: which tiers and which data this machine can test."""

import gc
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.emulator import emulate_hopper
from tests.interpreter import interpret_triton
from trtllm_kimi.log import warn_once
from trtllm_kimi.ops.runtime.tiers import Tier, capability, force_tier

HAS_GPU = torch.cuda.is_available()
SHARED = Path(os.environ.get("TRTLLM_KIMI_TEST_DATA", Path(__file__).parents[2] / "shared"))

if not HAS_GPU:
    interpret_triton()


def pytest_collection_modifyitems(items):
    """Start with the minute-long tests, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name != "test_cross_compilation.py")


def pytest_runtest_setup(item):
    emulated = not HAS_GPU and item.get_closest_marker("emulated")
    needs_hopper = item.get_closest_marker("hopper") and not emulated
    if (needs_hopper or item.get_closest_marker("gpu")) and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if needs_hopper and capability(torch.device("cuda")) != (9, 0):
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_logfinish():
    """Hand back the huge pools that some tests allocate, so that parallel workers fit one GPU."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    """What a test logs must not depend on the tests that ran before it."""
    warn_once.cache_clear()


@dataclass(frozen=True)
class Backend:
    """A forced tier, with the device and activation dtype to test it in."""

    tier: Tier
    device: torch.device
    dtype: torch.dtype

    @property
    def interpreted(self):
        return self.tier is Tier.TRITON and self.device.type == "cpu"


def _backend(tier):
    if tier is Tier.REFERENCE:
        return Backend(tier, torch.device("cpu"), torch.float32)
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if HAS_GPU:
        return Backend(tier, torch.device("cuda", 0), torch.bfloat16)
    # The interpreter's bf16 arithmetic is wrong.
    return Backend(tier, torch.device("cpu"), torch.float16)


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    """Each tier of an op that has no tuned kernel."""
    with force_tier(Tier(request.param)):
        yield _backend(Tier(request.param))


@pytest.fixture(params=["reference", "triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def tuned_backend(request):
    """Each tier of an op that has a tuned kernel. Without a GPU, that one needs `emulated`."""
    tier = Tier(request.param)
    if tier is Tier.HOPPER and not HAS_GPU:
        with emulate_hopper():
            yield Backend(tier, torch.device("cpu"), torch.bfloat16)
    else:
        with force_tier(tier):
            yield _backend(tier)


@pytest.fixture(scope="session")
def shared_dir():
    """The folder of golden checkpoints and contracts, which is not part of the repository."""
    if not (SHARED / "golden").is_dir():
        if os.environ.get("TRTLLM_KIMI_REQUIRE_TEST_DATA") == "1":
            pytest.fail(f"the golden checkpoints are missing from {SHARED}")
        pytest.skip(f"no golden checkpoints in {SHARED}")
    return SHARED


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.hopper)])
def hopper_device(request):
    """Force the Hopper tier, on the GPU or emulated on the CPU, and give the device to use."""
    on_gpu = request.param == "gpu"
    with force_tier(Tier.HOPPER) if on_gpu else emulate_hopper():
        yield torch.device("cuda", 0) if on_gpu else torch.device("cpu")


@pytest.fixture
def hopper(hopper_device):
    """`hopper_device` as a `Backend`."""
    return Backend(Tier.HOPPER, hopper_device, torch.bfloat16)
