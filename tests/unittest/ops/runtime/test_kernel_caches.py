"""Damage, races and folders that cannot be written do no harm, to our cache or to Triton's."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cross_compile import compile_in_subprocess
from trtllm_kimi.ops.runtime import disk_cache

# Launches do nothing here, but Triton compiles and caches as it does on a GPU.
CROSS_COMPILED = """
import os, pathlib, sys
import torch, triton, triton.language as tl
from trtllm_kimi.ops.norm import gated_rms_norm, portable

root, x, events = pathlib.Path(sys.argv[1]), torch.ones(1, 1, 32), []
triton.knobs.compilation.listener = lambda cache_hit, **_: events.append(cache_hit)

def is_cached_in(cache):
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    for kernel in vars(portable).values():
        getattr(kernel, "device_caches", {}).clear()
    gated_rms_norm(x, x, x[0, 0])
    return events.pop()

assert [is_cached_in(root / "cache") for _ in range(2)] == [False, True]
assert os.listdir(root / "cache") == ["trtllm_kimi"]
cache = (root / "cache").rename(root / "moved")
assert is_cached_in(cache)
for ending, damage in (("cubin", b"cut"), ("json", b"{"), ("group", b""), ("cubin", None)):
    for file in cache.rglob(f"*.{ending}"):
        file.unlink() if damage is None else file.write_bytes(damage)
    assert [is_cached_in(cache) for _ in range(2)] == [False, True], ending
(root / "file").touch()
assert not is_cached_in(root / "file" / "cache")

@triton.jit
def host_kernel(x):
    tl.store(x, 1.0)

os.environ["TRITON_CACHE_DIR"] = str(root / "host")
host_kernel[(1,)](x)
assert len(list(root.glob("host/*/host_kernel.cubin"))) == 1
"""
RANK = """
import torch
from trtllm_kimi.ops.norm import gated_rms_norm

x = torch.full((1, 1, 32), 3.0, device="cuda")
print(gated_rms_norm(x, 0 * x, x[0, 0]).mean().item())
"""


@pytest.mark.parametrize("damage", [b"", b"co", b"coda", b"code and more"])
def test_damaged_file_is_missed_with_one_warning_and_replaced(tmp_path, caplog, damage):
    disk_cache.store(tmp_path, "key", "a.bin", b"code").write_bytes(damage)
    assert [disk_cache.find(tmp_path, "key", "a.bin") for _ in range(2)] == [None, None]
    disk_cache.store(tmp_path, "key", "a.bin", b"code")
    assert disk_cache.find(tmp_path, "key", "a.bin").contents == b"code"
    [warning] = caplog.messages
    assert "damaged" in warning and str(tmp_path) in warning


def test_unwritable_cache_gives_a_temporary_file_and_one_warning(tmp_path, caplog):
    root = tmp_path / "cache"
    root.write_text("a file where the folder should be, which stops root too")
    assert disk_cache.find(root, "a", "a.bin") is None
    assert [disk_cache.store(root, k, "a.bin", b"code").read_bytes() for k in "ab"] == [b"code"] * 2
    [warning] = caplog.messages
    assert "cannot be written" in warning


@pytest.mark.parametrize("root", ["", "~nobody-by-this-name/cache"])
def test_cache_that_names_no_folder_stays_out_of_the_working_directory(root):
    assert disk_cache.resolve(root).is_absolute()


def test_racing_writers_of_different_builds_never_expose_a_mixture(tmp_path):
    builds = [bytes([i]) * 2**17 for i in range(3)]

    def store_and_find(i):
        disk_cache.store(tmp_path, str(i // 6), "a.bin", builds[i % 3])
        return disk_cache.find(tmp_path, str(i // 6), "a.bin").path.read_bytes()

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(store_and_find, range(120))) <= set(builds)
    assert len(list(tmp_path.glob("*/*"))) == 20 * 3


def test_triton_rebuilds_our_kernels_as_needed_and_caches_the_hosts_as_usual(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "script.py").write_text(CROSS_COMPILED)
    assert compile_in_subprocess("sm90", script, tmp_path)[-1].name == "host_kernel"


def test_cache_manager_that_the_host_chose_is_kept():
    triton = pytest.importorskip("triton")
    from triton.runtime import cache

    from trtllm_kimi.ops.runtime import triton_cache

    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = cache.RemoteCacheManager
        triton_cache.install()
        assert triton.knobs.cache.manager_class is cache.RemoteCacheManager


@pytest.mark.gpu
def test_ranks_run_on_a_contested_a_damaged_and_an_unwritable_cache(tmp_path):
    """On a GPU, Triton also caches the shared libraries of its driver and launchers."""

    def run_rank(cache):
        environment = os.environ | {"TRITON_CACHE_DIR": str(cache)}
        command, root = [sys.executable, "-c", RANK], Path(__file__).parents[4]
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert float(done.stdout.split()[-1]) == pytest.approx(1.5, rel=1e-4)
        return done.stderr

    sound, cut, file = tmp_path / "sound", tmp_path / "cut", tmp_path / "file"
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_rank, [sound] * 3))
        for path in shutil.copytree(sound, cut).rglob("*"):
            if path.is_file():
                os.truncate(path, path.stat().st_size // 2)
        file.touch()
        warm, damaged, unwritable = pool.map(run_rank, [sound, cut, file / "cache"])
    assert "kernel cache" not in warm
    assert damaged.count("rebuilding damaged files") == 1
    assert unwritable.count("cannot be written") == 1
