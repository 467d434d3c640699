"""Damage, races and folders that cannot be written do no harm. Triton's cache is left alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cross_compile import compile_in_subprocess
from trtllm_kimi.ops.runtime import disk_cache

# Launches do nothing here, but Triton compiles and caches as it does on a GPU.
CROSS_COMPILED = """
import os, pathlib, sys
import torch, triton
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.runtime import loaded_kernels

os.environ["TRITON_CACHE_DIR"] = sys.argv[1]
x = torch.ones(1, 1, 32)
assert loaded_kernels() == []
for _ in range(2):
    gated_rms_norm(x, x, x[0, 0])
    assert len(loaded_kernels()) == 1
assert triton.knobs.cache.manager_class is None
assert len(list(pathlib.Path(sys.argv[1]).glob("*/*gated_rms_norm*.cubin"))) == 1
"""


@pytest.mark.parametrize("damage", [b"", b"co", b"coda", b"code and more"])
def test_damaged_file_is_missed_with_one_warning_and_replaced(tmp_path, caplog, damage):
    disk_cache.store(tmp_path, "key", b"code")
    [file] = tmp_path.glob("*/*")
    file.write_bytes(damage)
    assert [disk_cache.find(tmp_path, "key") for _ in range(2)] == [None, None]
    disk_cache.store(tmp_path, "key", b"code")
    assert disk_cache.find(tmp_path, "key") == b"code"
    [warning] = caplog.messages
    assert "damaged" in warning and str(tmp_path) in warning


def test_unwritable_cache_gives_one_warning(tmp_path, caplog):
    root = tmp_path / "cache"
    root.write_text("a file where the folder should be, which stops root too")
    for key in "ab":
        disk_cache.store(root, key, b"code")
        assert disk_cache.find(root, key) is None
    [warning] = caplog.messages
    assert "cannot be written" in warning


def test_cache_that_names_no_folder_stays_out_of_the_working_directory(monkeypatch):
    monkeypatch.setenv("TRTLLM_KIMI_CACHE_DIR", "")
    assert disk_cache.cache_dir().is_absolute()
    monkeypatch.setenv("TRTLLM_KIMI_CACHE_DIR", "~nobody-by-this-name/cache")
    assert disk_cache.cache_dir() is None


def test_racing_writers_of_different_builds_never_expose_a_mixture(tmp_path):
    builds = [bytes([i]) * 2**17 for i in range(3)]

    def store_and_find(i):
        disk_cache.store(tmp_path, str(i // 6), builds[i % 3])
        return disk_cache.find(tmp_path, str(i // 6))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(store_and_find, range(120))) <= set(builds)
    assert len(list(tmp_path.glob("*/*"))) == 20 * 3


def test_triton_caches_our_kernels_as_it_does_any_others(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "script.py").write_text(CROSS_COMPILED)
    assert len(compile_in_subprocess("sm90", script, tmp_path / "cache")) == 1
