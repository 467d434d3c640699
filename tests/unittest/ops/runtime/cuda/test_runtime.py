"""The kernel cache, build failures, and launches on streams, graphs and threads."""

import ctypes.util
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.emulator import EmulationError, emulate_hopper
from trtllm_kimi.ops.runtime import OpKernel, Reference, loaded_kernels
from trtllm_kimi.ops.runtime.cuda import (
    BOOL,
    F32,
    I32,
    I64,
    POINTER,
    SM90,
    Kernel,
    Source,
    Struct,
    compiler,
    driver,
)
from trtllm_kimi.ops.runtime.kernels import choose_kernel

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
    return Source(tmp_path / "add.cu", SM90, {"add": Struct({"values": POINTER})})


def test_second_build_comes_from_the_cache(source):
    cubin = compiler.build(source, ONCE)
    with mock.patch.object(compiler, "compile_cubin", side_effect=AssertionError):
        assert compiler.build(source, ONCE) == cubin
    assert cubin.startswith(b"\x7fELF")


def test_source_headers_and_macros_are_all_in_the_key(source):
    cubins = {compiler.build(source, ONCE), compiler.build(source, {"TIMES": 2})}
    source.path.with_name("amount.cuh").write_text("constexpr int AMOUNT = 5;")
    cubins.add(compiler.build(source, ONCE))
    source.path.write_text(ADD.replace("+=", "-="))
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
    kernel, cpu = Kernel(source, "add", 32), torch.device("cpu")
    table = [OpKernel("hopper", print, lambda call: kernel.refusal(cpu)), Reference(print)]
    with (
        mock.patch.object(OpKernel, "runs_on", return_value=True),
        mock.patch.object(compiler, "compile_cubin", wraps=compiler.compile_cubin) as compile_cubin,
        caplog.at_level(logging.WARNING),
    ):
        assert [choose_kernel("add", table, None, cpu) for _ in range(3)] == [table[1]] * 3
    assert compile_cubin.call_count == 1
    [warning] = caplog.messages
    assert '"TIMES" is undefined' in warning


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="a driver is installed")
def test_missing_driver_is_a_refusal(source):
    assert "libcuda" in Kernel(source, "add", 32, defines=ONCE).refusal(torch.device("cuda:0"))


@pytest.mark.hopper
def test_image_that_the_driver_rejects_is_a_refusal(source):
    with mock.patch.object(compiler, "build", return_value=b"no cubin".ljust(256)):
        reason = Kernel(source, "add", 32).refusal(torch.device("cuda"))
    assert "cuModuleLoadData failed" in reason
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_kernel_with_no_room_on_the_device_is_a_refusal(source):
    function = mock.Mock(resident_blocks=lambda: 0)
    with mock.patch("trtllm_kimi.ops.runtime.cuda.kernel.load_function", return_value=function):
        assert "no room" in Kernel(source, "add", 32).refusal(torch.device("cuda:0"))


def test_lack_of_memory_is_a_refusal_that_passes(source):
    kernel, device, before = Kernel(source, "add", 32), torch.device("cuda:0"), loaded_kernels()
    library = mock.Mock(**{"cuModuleLoadData.side_effect": [2, 0]})

    def load(kernel, device):
        driver._call("cuModuleLoadData")
        return mock.Mock(resident_blocks=lambda: 1)

    with (
        mock.patch.object(driver, "_library", return_value=library),
        mock.patch("trtllm_kimi.ops.runtime.cuda.kernel.load_function", load),
    ):
        assert "for now: cuModuleLoadData failed" in kernel.refusal(device)
        assert loaded_kernels() == before
        assert [kernel.refusal(device) for _ in range(2)] == [None, None]
    assert sorted(loaded_kernels()) == sorted([*before, "add {}"])


FIELDS = """
#include <ptx.cuh>
struct Pair { int* to; int a; };
struct Params { Pair pair; float b; bool c; };
KERNEL(32, 1) fields(PARAMS(Params) p) { *p.pair.to = p.pair.a + p.b + p.c; }
"""
PAIR = Struct({"to": POINTER, "a": I32})
MISMATCHES = {
    "order": ({"pair": PAIR, "c": BOOL, "b": F32}, "has c at offset 16"),
    "kind": ({"pair": PAIR, "b": I32, "c": BOOL}, "has b at offset 16, as 4 bytes of INTEGER"),
    "width": ({"pair": Struct({"to": POINTER, "a": I64}), "b": F32, "c": BOOL}, "has pair.a"),
    "name": ({"pair": PAIR, "b": F32, "d": BOOL}, "no member"),
    "one more": ({"pair": PAIR, "b": F32, "c": BOOL, "d": I64}, "gives the struct 32 bytes"),
    "one less, in the padding": ({"pair": PAIR, "b": F32}, "binding"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_struct_that_differs_from_the_kernels_is_a_refusal(source, case):
    fields, message = MISMATCHES[case]
    source.path.write_text(FIELDS)
    kernel = Kernel(source._replace(functions={"fields": Struct(fields)}), "fields", 32)
    assert message in kernel.refusal(torch.device("cuda:0"))


def test_emulator_checks_the_struct_and_every_field_needs_a_value(source):
    source.path.write_text(FIELDS)
    right, wrong = (
        Kernel(source._replace(functions={"fields": Struct(fields)}), "fields", 32)
        for fields in ({"pair": PAIR, "b": F32, "c": BOOL}, MISMATCHES["order"][0])
    )
    to, where = torch.zeros(1, dtype=torch.int32), (torch.device("cpu"), (1, 1, 1))
    with emulate_hopper():
        right.launch(*where, c=True, b=20.0, pair={"a": 300, "to": to})
        with pytest.raises(EmulationError, match="has c at offset 16"):
            wrong.launch(*where, c=True, b=20.0, pair={"a": 300, "to": to})
        with pytest.raises(TypeError, match=r"\['c'\] are missing and \['d'\] unknown"):
            right.launch(*where, d=True, b=20.0, pair={"a": 300, "to": to})
        with pytest.raises(TypeError, match="a pointer is a tensor"):
            right.launch(*where, c=True, b=20.0, pair={"a": 300, "to": to.data_ptr()})
    assert to.item() == 321


@pytest.mark.hopper
def test_launch_from_a_new_thread_and_in_a_graph(source):
    kernel = Kernel(source, "add", 32, defines=ONCE)
    values = torch.zeros(32, dtype=torch.int32, device="cuda")

    def launch():
        kernel.launch(values.device, (1, 1, 1), values=values)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch).result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    graph.replay()
    graph.replay()
    assert values.tolist() == [9] * 32
