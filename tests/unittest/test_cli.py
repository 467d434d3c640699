"""The `trtllm-kimi` command."""

import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from tests.serving import DEVICES, make_llm, output_ids
from trtllm_kimi import SamplingParams, __version__
from trtllm_kimi.cli import main
from trtllm_kimi.commands.prompt_file import read_prompts


def generate(model_dir, *arguments):
    return main(
        ["generate", str(model_dir), "--device=cpu", "--max-tokens=3", *map(str, arguments)]
    )


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "trtllm_kimi", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "doctor" in done.stdout
    assert "torch" not in done.stderr


def test_generate_prints_what_the_api_returns(model_dir, tmp_path, capsys):
    (tmp_path / "prompts").write_text('{"prompt_token_ids": [4, 5]}\n')
    params = SamplingParams(max_tokens=3, temperature=0.7, seed=1)
    expected = output_ids(make_llm(model_dir).generate([[1, 2, 3], [4, 5]], params))
    arguments = ["--token-ids=1,2,3", "--prompt-file", tmp_path / "prompts"]
    arguments += ["--temperature=0.7", "--seed=1"]

    assert generate(model_dir, *arguments) == 0
    assert capsys.readouterr().out.split() == [",".join(map(str, ids)) for ids in expected]
    assert generate(model_dir, *arguments, "--json", "--max-draft-len=2") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["token_ids"] for line in lines] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no prompt: give"),
        (["--token-ids=999"], "--token-ids [999]: token id 999 is outside the vocabulary of 258"),
        (["--token-ids=1", "--top-p=2"], "top_p: input should be less than or equal to 1, got 2.0"),
        (["--token-ids=1", "--device=gpu"], "device: must be 'cpu', 'cuda' or 'cuda:N'"),
        (["--token-ids="], "--token-ids []: it is empty"),
        (["--token-ids=1", "--kv-cache-tokens=0"], "kv_cache_config.max_tokens: input should be"),
        (["--prompt-file=absent.jsonl"], "absent.jsonl"),
    ],
)
def test_an_error_is_one_line_and_comes_before_loading(
    model_dir, capsys, monkeypatch, arguments, message
):
    monkeypatch.setattr("trtllm_kimi.commands.generate.LLM", lambda *_, **__: pytest.fail("loaded"))
    assert generate(model_dir, *arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_two_lists_of_ids_do_not_merge(model_dir, capsys):
    with pytest.raises(SystemExit, match="2"):
        generate(model_dir, "--token-ids=[1, 2], [3]")
    assert "expected ids such as 1,2,3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (KeyboardInterrupt(), 130, "trtllm-kimi: interrupted"),
        (ValueError("one of:\n (1) this\n"), 1, "trtllm-kimi: error: one of: (1) this"),
        (RuntimeError("CUDA error: out of memory\nAdvice"), 1, "error: CUDA error: out of memory"),
        (None, 1, "allocate memory"),
    ],
)
def test_a_failure_while_running_is_one_line(monkeypatch, capsys, error, status, line):
    def fail(args):
        if error is None:
            torch.empty(2**60, dtype=torch.uint8)
        raise error

    monkeypatch.setattr("trtllm_kimi.commands.plugin_dir.run", fail)
    assert main(["plugin-dir"]) == status
    [printed] = capsys.readouterr().err.splitlines()
    assert line in printed


def test_a_full_disk_under_the_demo_is_one_line(tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr("trtllm_kimi.model.random_checkpoint.save_file", fail)
    assert main(["demo", "--device=cpu", "--save", str(tmp_path)]) == 1
    assert "model.safetensors: No space left" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_demo_cut_short_while_saving_can_be_run_again(tmp_path, monkeypatch):
    def copy_a_part(source, target):
        target.write_text("a part")
        if len(list(tmp_path.iterdir())) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("trtllm_kimi.commands.demo._serve", lambda *_: [])
    monkeypatch.setattr("trtllm_kimi.commands.demo._check", lambda *_: 0.0)
    monkeypatch.setattr("shutil.copyfile", copy_a_part)
    assert main(["demo", "--device=cpu", "--save", str(tmp_path)]) == 130
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("hook", ["add_arguments", "run"])
@pytest.mark.parametrize("mishandling", ["pass", "raise ImportError('a broken install')"])
def test_ctrl_c_during_an_import_is_neither_lost_nor_misreported(tmp_path, hook, mishandling):
    (tmp_path / "library.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\n"
        f"except BaseException: {mishandling}"
    )
    code = f"""
import signal, sys
from trtllm_kimi.cli import main
from trtllm_kimi.commands import plugin_dir
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.append({str(tmp_path)!r})
plugin_dir.{hook} = lambda _: __import__("library") and 0
sys.exit(main(["plugin-dir"]))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "trtllm-kimi: interrupted\n")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"trtllm-kimi {__version__}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [
        ("", 141, ""),
        (">/dev/full", 1, "cannot write to standard output: No space left on device"),
        (">&-", 1, "standard output is closed"),
    ],
)
def test_output_that_cannot_be_written(redirection, status, message):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        ["sh", "-c", f'"$0" -m trtllm_kimi plugin-dir {redirection}', sys.executable],
        stdout=writer,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": "", "LC_ALL": "C"},
        check=False,
    )
    os.close(writer)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, int(bool(message)))
    assert message in done.stderr


@pytest.mark.parametrize(
    "contents",
    [
        b'{"prompt": "h\xc3\xa9"}\n{"prompt_token_ids": [1, 2]}\n',
        b'\xef\xbb\xbf{"id": 1, "prompt": "h\xc3\xa9"}\r\n\r\n{"prompt_token_ids": [1, 2]}',
        '[\n {"prompt": "hé"},\n {"prompt": null, "prompt_token_ids": [1, 2]}\n]'.encode("utf-16"),
    ],
    ids=["clean", "mark, CRLF and extra key", "UTF-16 array"],
)
def test_prompt_files_read_alike(tmp_path, contents):
    (tmp_path / "prompts").write_bytes(contents)
    records = read_prompts(tmp_path / "prompts", SamplingParams())
    assert [record.prompt for record in records] == ["hé", [1, 2]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\nHello', "not JSON .*line 2"),
        ('{"prompt": "a"}\n{"text": "b"}', "record 2 must be an object with one of"),
        ('{"prompt": "a", "prompt_token_ids": [1]}', "has both prompt and prompt_token_ids"),
        ('{"prompt_token_ids": "1 2"}', "prompt_token_ids must be a list"),
    ],
)
def test_a_bad_prompt_file_is_refused(tmp_path, contents, message):
    (tmp_path / "prompts").write_text(contents)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "prompts", SamplingParams())


def test_each_line_has_its_own_settings_and_id(model_dir, monkeypatch, capsys, caplog):
    pytest.importorskip("transformers")
    chat = [*b"user: Hi", 257, *b"assistant: "]
    lines = [
        {"id": "a", "input_ids": [4, 5], "max_tokens": 1, "source": "wiki"},
        {"task_id": 0, "prompt": None, "input_ids": [4, 5], "output_tokens": 2},
        {"messages": [{"role": "user", "content": "Hi"}], "temperature": 1, "seed": 2},
    ]
    params = [SamplingParams(max_tokens=1), SamplingParams(max_tokens=2)]
    params.append(SamplingParams(max_tokens=3, temperature=1, seed=2))
    expected = output_ids(make_llm(model_dir).generate([[4, 5], [4, 5], chat], params))
    piped = "\n".join(map(json.dumps, lines)).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert generate(model_dir, "--prompt-file", "-", "--json") == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["token_ids"] for line in printed] == expected
    assert [line.get("id") for line in printed] == ["a", 0, None]
    assert caplog.messages == ["standard input: ignoring the keys source"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"input_ids": 1}', "input_ids must be a list"),
        ('{"input_ids": [999]}', "token id 999"),
        ('{"input_ids": [1], "max_tokens": 0}', "max_tokens: input should be"),
        ('{"input_ids": [1], "max_tokens": 99}', "1 prompt tokens and up to 99 new ones need 2"),
    ],
)
def test_every_error_counts_a_files_records_alike(model_dir, tmp_path, capsys, record, message):
    (tmp_path / "prompts").write_text('{"input_ids": [1]}\n' + record)
    arguments = ["--token-ids=1", "--kv-cache-tokens=64", "--prompt-file", tmp_path / "prompts"]
    assert generate(model_dir, *arguments) == 1
    assert f"prompts, record 2: {message}" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
def test_the_demo_checks_itself_and_saves_a_checkpoint(tmp_path, capsys, monkeypatch, device):
    assert main(["demo", "--device", device, "--save", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    for words in ("random", "mixed, eager", "kda_prefill", "tokens a second", "within the limit"):
        assert words in output
    suggested = shlex.split(output.partition("Try: ")[2])
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main([*suggested[suggested.index("generate") :], "--max-num-tokens=8"]) == 0
    assert main(["demo", "--device", device, "--save", str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err


def test_doctor_names_each_ops_kernel(capsys):
    assert main(["doctor", "--device=cpu"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    for op in ("kda_prefill", "kda_decode", "kda_verify", "mla_decode"):
        assert [op, "reference"] in rows


@pytest.mark.parametrize(
    ("version", "group", "allowed", "verdict"),
    [
        ("0.35.0+cu130", "general", None, "vLLM will load it"),
        ("0.35.1", "general", "other,trtllm_kimi", "vLLM will load it"),
        ("0.35.0", "general", "", "inactive: VLLM_PLUGINS does not list"),
        ("0.35.0", "other", None, "inactive: its entry point is missing"),
        ("0.3.5", "general", None, "inactive: it is for vLLM 0.35, not 0.3.5"),
    ],
)
def test_doctor_says_whether_vllm_would_load_us(
    tmp_path, monkeypatch, capsys, version, group, allowed, verdict
):
    for name in ("vllm", "trtllm_kimi"):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text(f"[vllm.{group}_plugins]\ntrtllm_kimi = a:b\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("trtllm_kimi.commands.doctor._probe", lambda device: [])
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if allowed is not None:
        monkeypatch.setenv("VLLM_PLUGINS", allowed)
    assert main(["doctor", "--device=cpu"]) == 0
    assert verdict in capsys.readouterr().out


def test_plugin_dir_is_the_plugin_package(capsys):
    assert main(["plugin-dir"]) == 0
    folder = Path(capsys.readouterr().out.strip())
    assert (folder.name, (folder / "__init__.py").is_file()) == ("trtllm_kimi_plugin", True)
