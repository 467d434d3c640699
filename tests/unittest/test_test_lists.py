"""The test lists name what exists, leave nothing out, and refuse a machine that cannot run them."""

import re
import sys

import pytest

from test_lists import run as runner
from test_lists.run import TESTS, Entry, select_entries

MACHINES = {"l0_cpu": [], "l0_h100": ["NVIDIA H100 80GB HBM3"], "l0_b200": ["NVIDIA B200"]}
NEEDS_GPU = re.compile(r"mark\.(gpu|hopper)\b|\b(tuned_)?backend\b[,)]")


def files_under(target):
    path = TESTS / target.partition("::")[0]
    return {path} if path.is_file() else set(path.rglob("test_*.py"))


def listed_files(*names):
    files = set()
    for entry in (entry for name in names for entry in select_entries(name, MACHINES[name])):
        files |= files_under(entry.target).difference(*map(files_under, entry.ignored))
    return files


def test_these_are_all_the_lists():
    assert {path.stem for path in runner.LISTS.glob("*.yml")} == MACHINES.keys()


@pytest.mark.parametrize("name", MACHINES)
def test_every_entry_exists(name):
    for entry in select_entries(name, MACHINES[name]):
        assert all(map(files_under, (entry.target, *entry.ignored))), entry
        path, *names = entry.target.partition("[")[0].split("::")
        for test in names:
            assert re.search(rf"(def|class) {test}\b", (TESTS / path).read_text()), entry


def test_every_test_file_is_listed():
    files = files_under(".") - files_under(runner.REAL_HOST_TESTS)
    assert files - listed_files("l0_cpu") == set(), "add these to test_lists/l0_cpu.yml"
    on_gpu = {path for path in files if NEEDS_GPU.search(path.read_text())}
    assert on_gpu - listed_files("l0_h100") == set(), "add these to test_lists/l0_h100.yml"
    for name, stage in (("l0_h100", "post_merge"), ("l0_b200", "pre_merge")):
        targets = [entry.target for entry in select_entries(name, MACHINES[name], stage)]
        assert runner.REAL_HOST_TESTS in targets


@pytest.mark.parametrize(
    ("name", "gpus"), [("l0_h100", []), ("l0_h100", ["NVIDIA A100"]), ("l0_b200", ["NVIDIA H200"])]
)
def test_a_gpu_list_fails_without_its_gpu(name, gpus):
    with pytest.raises(SystemExit, match=f"{name} needs 1 GPU matching"):
        select_entries(name, gpus)


@pytest.mark.parametrize(
    ("name", "options"), [("l0_b200", []), ("l0_h100", ["--stage=post_merge"])]
)
def test_only_the_real_hosts_tests_need_tensorrt_llm(tmp_path, monkeypatch, name, options):
    (tmp_path / "tensorrt_llm.py").write_text("raise ImportError('no libmpi')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    runner.require_real_host("l0_h100", select_entries("l0_h100", MACHINES["l0_h100"]))
    monkeypatch.setattr(runner.torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(runner.torch.cuda, "get_device_name", lambda index: MACHINES[name][0])
    monkeypatch.setattr(sys, "argv", ["run.py", *options, f"test_lists/{name}.yml"])
    with pytest.raises(SystemExit, match=rf"{name} needs tensorrt_llm.*no libmpi"):
        runner.main()


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (['a/test_x.py -k "not bad" TIMEOUT (1)', "a --ignore=a/test_x.py"], 0),
        (["a/test_x.py::test_bad", "a/test_y.py -k good"], 1),
    ],
)
def test_the_runner_honours_each_entry_and_reports_any_failure(
    tmp_path, monkeypatch, lines, status
):
    (tmp_path / "tests" / "a").mkdir(parents=True)
    (tmp_path / "tests/a/test_x.py").write_text("def test_good(): ...\ndef test_bad(): assert 0")
    (tmp_path / "tests/a/test_y.py").write_text("def test_good(): ...")
    monkeypatch.setattr(runner, "TESTS", tmp_path / "tests")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert runner.run([Entry.parse(line) for line in lines], ["-q"]) == status
