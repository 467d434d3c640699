"""The plugin inside the real TensorRT-LLM. Each test starts processes, as a user would."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch

from tests.host_double.worker import STAGE_OPS, reported_kernels
from tests.unittest.real_tensorrt_llm import checkpoints
from trtllm_kimi.executor.cross_check import row_errors
from trtllm_kimi.hosts.settings import OPS, variable
from trtllm_kimi.ops.runtime.tiers import capability
from trtllm_kimi.plugin_info import plugin_dir

pytestmark = [
    pytest.mark.tensorrt_llm,
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt_llm"), reason="needs tensorrt_llm"),
]

START_UP_SECONDS = 1200


def is_hopper():
    return torch.cuda.is_available() and capability(torch.device("cuda")) == (9, 0)


def environment(switch):
    settings = {variable(op): switch for op in OPS}
    if is_hopper():
        settings[variable("mla_decode")] = "on"  # The host's own misreads K3's cache there.
    else:
        settings[variable("experts")] = "off"
    return os.environ | settings | {"TRTLLM_KIMI_STRICT": "1", "TRTLLM_KIMI_SELF_CHECK": "on"}


def run_python(*arguments, switch="on"):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(switch),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=START_UP_SECONDS,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def k3_kernels():
    fastest = "hopper" if is_hopper() else "triton"
    kernels = dict.fromkeys(("kda_prefill", "kda_decode", "mla_decode"), fastest)
    kernels["attention_residual"] = "triton"
    return kernels | ({"routed_experts": fastest} if is_hopper() else {})


def assert_ran(log, kernels):
    """Each op's calls in the host's warm-up all went to this kernel, and no other op ran."""
    reported = {op: taken for op, taken in reported_kernels(log).items() if op not in STAGE_OPS}
    assert reported == {op: {kernel} for op, kernel in kernels.items()}, log
    assert "trtllm_kimi: leaving" not in log


def assert_logits(checkpoint, reference, cache_dtype, switch, folder):
    """Run the LLM API; compare its logits with `reference`'s on the same tokens. Return the log."""
    script, path = Path(__file__).with_name("generate.py"), folder / "results.pt"
    log = run_python(script, checkpoint, cache_dtype, path, switch=switch)
    results = torch.load(path)
    expected = reference(checkpoint, [prompt + tokens[:-1] for prompt, (tokens, _) in results])
    for (_, (tokens, logits)), rows in zip(results, expected, strict=True):
        # The median, because rounding changes the chosen experts for a few tokens.
        error = row_errors(logits, rows[-len(tokens) :]).median()
        assert error < (0.13 if cache_dtype == "fp8" else 0.05)
    return log


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    if chosen := os.environ.get("TRTLLM_KIMI_TEST_MODEL"):
        return Path(chosen)
    return checkpoints.write_k3(tmp_path_factory.mktemp("checkpoint") / "kimi")


def test_every_symbol_and_signature_matches():
    script = "import json, trtllm_kimi.plugin_info as p; print(json.dumps(p.plugin_report()))"
    verdicts = dict(json.loads(run_python("-c", script).splitlines()[-1]))
    accepted = r"registered|trtllm_kimi|interface matches|host \(interface matches; .*"
    assert all(re.fullmatch(accepted, verdict) for verdict in verdicts.values()), verdicts


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("switch", ["on", "off"])
def test_k3_with_experts_gives_the_references_logits(checkpoint, tmp_path, cache_dtype, switch):
    """If only "off" fails, the fault lies in the host's own kernels for K3 on this GPU."""
    log = assert_logits(checkpoint, checkpoints.k3_logits, cache_dtype, switch, tmp_path)
    always_ours = {"mla_decode": "hopper"} if is_hopper() else {}
    assert_ran(log, k3_kernels() if switch == "on" else always_ours)


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_deepseek_gives_the_references_logits(tmp_path, cache_dtype):
    checkpoint = checkpoints.write_deepseek(tmp_path / "deepseek")
    log = assert_logits(checkpoint, checkpoints.deepseek_logits, cache_dtype, "on", tmp_path)
    assert_ran(log, {"mla_decode": k3_kernels()["mla_decode"]})


@pytest.mark.gpu
def test_trtllm_serve_answers_a_request(checkpoint, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    config, log = tmp_path / "serve.yml", tmp_path / "serve.log"
    cache = {"dtype": "fp8", "tokens_per_block": 64, "free_gpu_memory_fraction": 0.1}
    limits = {"max_batch_size": 4, "max_seq_len": 512}
    config.write_text(json.dumps({**limits, "trust_remote_code": True, "kv_cache_config": cache}))
    command = [
        shutil.which("trtllm-serve") or pytest.fail("trtllm-serve is not on PATH"),
        *(checkpoint, "--config", config, "--custom_module_dirs", plugin_dir()),
        *("--host", "127.0.0.1", "--port", str(port)),
    ]
    body = {"model": checkpoint.name, "prompt": [1, 2, 3], "max_tokens": 8, "ignore_eos": True}
    with _serving(command, log, f"http://127.0.0.1:{port}") as url:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=120) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 8
    assert_ran(log.read_text(), k3_kernels())


@contextlib.contextmanager
def _serving(command, log, url):
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=environment("on"), stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_UP_SECONDS
        while not _is_healthy(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # Its own session: the server and its workers.
        server.wait()


def _is_healthy(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
