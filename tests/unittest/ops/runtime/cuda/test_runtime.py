"""The kernel cache, build failures, and launches on streams, graphs and threads."""

import ctypes.util
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from trtllm_kimi.ops.runtime import tiers
from trtllm_kimi.ops.runtime.cuda import Kernel, compiler
from trtllm_kimi.ops.runtime.tiers import Tier

ADD = """
#include <ptx.cuh>
#include "amount.cuh"
struct Params { int* values; };
KERNEL(32, 1) add(PARAMS(Params) p) { p.values[threadIdx.x] += AMOUNT * TIMES; }
"""
ONCE = {"TIMES": 1}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_KIMI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, cache):
    pytest.importorskip("cuda.bindings")
    (tmp_path / "amount.cuh").write_text("constexpr int AMOUNT = 3;")
    (tmp_path / "add.cu").write_text(ADD)
    return tmp_path / "add.cu"


def test_second_build_comes_from_the_cache(source):
    cubin = compiler.build(source, ONCE)
    with mock.patch.object(compiler, "compile_cubin", side_effect=AssertionError):
        assert compiler.build(source, ONCE) == cubin
    assert cubin.startswith(b"\x7fELF")


def test_source_headers_and_macros_are_all_in_the_key(source):
    cubins = {compiler.build(source, ONCE), compiler.build(source, {"TIMES": 2})}
    source.with_name("amount.cuh").write_text("constexpr int AMOUNT = 5;")
    cubins.add(compiler.build(source, ONCE))
    source.write_text(ADD.replace("+=", "-="))
    cubins.add(compiler.build(source, ONCE))
    assert len(cubins) == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:500], lambda b: b[:-1] + b"?"])
def test_damaged_entry_is_rebuilt(source, cache, damage):
    cubin = compiler.build(source, ONCE)
    [entry] = cache.glob("*/*")
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    assert compiler.build(source, ONCE) == cubin
    assert entry.read_bytes() == sound


def test_cache_that_cannot_be_written_is_done_without(source, cache):
    cache.write_text("a file where the folder should be, which stops root too")
    assert compiler.build(source, ONCE).startswith(b"\x7fELF")


def test_racing_builds_agree_and_leave_one_entry(source, cache):
    with ThreadPoolExecutor(4) as pool:
        cubins = set(pool.map(lambda _: compiler.build(source, ONCE), range(4)))
    assert len(cubins) == 1
    assert len(list(cache.glob("*/*"))) == 1


def test_kernel_that_does_not_build_falls_back_with_one_warning(source, caplog):
    kernel, cpu = Kernel(source, "add", "P", 32), torch.device("cpu")
    refusals = {Tier.HOPPER: lambda: kernel.refusal(cpu), Tier.TRITON: tiers.accepts}
    with (
        mock.patch.object(tiers, "_is_built_for", return_value=True),
        mock.patch.object(compiler, "compile_cubin", wraps=compiler.compile_cubin) as compile_cubin,
        caplog.at_level(logging.WARNING),
    ):
        assert [tiers.select_tier("add", cpu, refusals) for _ in range(3)] == [Tier.TRITON] * 3
    assert compile_cubin.call_count == 1
    [warning] = caplog.messages
    assert '"TIMES" is undefined' in warning


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="a driver is installed")
def test_missing_driver_is_a_refusal(source):
    assert "libcuda" in Kernel(source, "add", "P", 32, defines=ONCE).refusal(torch.device("cuda:0"))


@pytest.mark.hopper
def test_image_that_the_driver_rejects_is_a_refusal(source):
    with mock.patch.object(compiler, "build", return_value=b"no cubin".ljust(256)):
        reason = Kernel(source, "add", "P", 32).refusal(torch.device("cuda"))
    assert "cuModuleLoadData failed" in reason
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_kernel_with_no_room_on_the_device_is_a_refusal(source):
    function = mock.Mock(params_bytes=8, resident_blocks=lambda: 0)
    with mock.patch("trtllm_kimi.ops.runtime.cuda.kernel.load_function", return_value=function):
        assert "no room" in Kernel(source, "add", "P", 32).refusal(torch.device("cuda:0"))


@pytest.mark.hopper
def test_format_that_does_not_fit_the_struct_is_a_refusal(source):
    assert "packs 16" in Kernel(source, "add", "PP", 32, defines=ONCE).refusal(torch.device("cuda"))


@pytest.mark.hopper
def test_launch_from_a_new_thread_and_in_a_graph(source):
    kernel = Kernel(source, "add", "P", 32, defines=ONCE)
    values = torch.zeros(32, dtype=torch.int32, device="cuda")

    def launch():
        kernel.launch(values.device, (1, 1, 1), values.data_ptr())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch).result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    graph.replay()
    graph.replay()
    assert values.tolist() == [9] * 32
