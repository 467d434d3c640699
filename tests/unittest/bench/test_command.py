import argparse
import json

import pytest
import torch

from trtllm_kimi.bench import command
from trtllm_kimi.bench.benchmark import Findings, Measurement, Options, Table
from trtllm_kimi.bench.report import Report


def bench(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([str(argument) for argument in arguments]))


def test_every_suite_lists_its_tables(capsys):
    assert bench("--list", *command.SUITES) == 0
    names = capsys.readouterr().out.split()
    assert {"kda-prefill/slow", "mla-decode/fp8"} <= set(names)
    assert {name.partition("/")[0] for name in names} == set(command.SUITES)


@pytest.mark.parametrize(
    ("name", "message"),
    [("kda", "no suite 'kda'.*kda-prefill"), ("mla-decode/fp4", "no table 'fp4'.*fp8")],
)
def test_unknown_name_lists_the_choices(name, message):
    with pytest.raises(ValueError, match=message):
        bench(name)


def test_bad_pattern_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        bench("--cases", "(")
    assert "not a regular expression" in capsys.readouterr().err


def test_without_a_gpu_nothing_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="need a CUDA device"):
        bench("--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("failures", "status"), [([], 0), (["a, ours: wrong result"], 1)])
def test_saved_run_is_printed_and_plotted(tmp_path, capsys, failures, status):
    pytest.importorskip("matplotlib")
    rows = [{"case": "a", "floor": 1.234, "ours": 123.4, "peer": None}, {"case": "least"}]
    table = Table("suite/table", "Op (µs)", rows, failures=failures, plotted=["ours", "peer"])
    Report({"GPU": "A card"}, [table]).save(tmp_path)
    assert bench("--from-json", tmp_path / "results.json", "--output", tmp_path / "out") == status
    printed = capsys.readouterr().out
    assert "|a|1.23|123|-|" in printed.replace(" ", "")
    assert ("FAILED" in printed) == bool(failures)
    assert (tmp_path / "out" / "suite-table.png").read_bytes().startswith(b"\x89PNG")


def test_measurement_that_fails_a_condition_keeps_its_figures():
    rows = [{"figure": "pages leaked", "value": 1}]
    for found, failures in (rows, []), (Findings(rows, ["a leak"]), ["a leak"]):
        measurement = Measurement("soak", "Soak", lambda options, found=found: found)
        table = measurement.measure(Options(torch.device("cpu")))
        assert (table.rows, table.failures) == (rows, failures)


@pytest.mark.parametrize("text", ["not JSON", "[]", '{"machine": {}, "tables": [{"rows": 1}]}'])
def test_foreign_json_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json is not a benchmark's results"):
        bench("--from-json", tmp_path / "other.json")


@pytest.mark.gpu
def test_one_case_from_check_to_json(tmp_path):
    selection = "--cases", "H12 8 of", "--contenders", "triton"
    assert bench("mla-decode/ragged", *selection, "--output", tmp_path) == 0
    [table] = json.loads((tmp_path / "results.json").read_text())["tables"]
    [row] = table["rows"]
    assert set(row) == {"case", "floor", "triton"}
    assert isinstance(row["triton"], float)


@pytest.mark.hopper
def test_a_whole_decode_step_beside_whichever_peers_are_installed(tmp_path):
    assert bench("whole-step/decode", "--cases", "H12 1x", "--output", tmp_path) == 0
    [table] = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert table["rows"][0]["path"] == "ours"
    assert all(row["GEMMs"] > 0 and row["rest"] > 0 for row in table["rows"])
