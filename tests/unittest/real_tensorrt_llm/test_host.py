"""The plugin inside the real TensorRT-LLM. Each test starts processes, as a user would."""

import contextlib
import importlib.util
import json
import os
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

from tests.numerics import relative_error
from trtllm_kimi.model.random_checkpoint import K3_TP8, write_random_checkpoint
from trtllm_kimi.plugin_info import plugin_dir

pytestmark = [
    pytest.mark.tensorrt_llm,
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt_llm"), reason="needs tensorrt_llm"),
]

OPS = ("kda_prefill", "kda_decode", "mla_decode")
START_UP_SECONDS = 1200


def environment(switch):
    settings = {f"TRTLLM_KIMI_{op.upper()}": switch for op in OPS}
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


def assert_ours_ran(log):
    assert all(f"{op}: trtllm_kimi" in log for op in OPS), log
    assert "trtllm_kimi: leaving" not in log


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Four random layers with one rank's K3 attention, or the folder in TRTLLM_KIMI_TEST_MODEL."""
    if chosen := os.environ.get("TRTLLM_KIMI_TEST_MODEL"):
        return Path(chosen)
    folder = tmp_path_factory.mktemp("checkpoint") / "kimi"
    # No experts, and so no quantization: the host refuses a scheme that covers the attention
    # projections, and its MoE kernels have size limits of their own.
    write_random_checkpoint(folder, **K3_TP8, first_k_dense_replace=4, max_position_embeddings=512)
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_every_symbol_and_signature_matches():
    script = "import json, trtllm_kimi.plugin_info as p; print(json.dumps(p.plugin_report()))"
    verdicts = dict(json.loads(run_python("-c", script).splitlines()[-1]))
    assert set(verdicts.values()) == {"registered", "trtllm_kimi", "interface matches"}, verdicts


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_llm_api_gives_the_hosts_own_logits(checkpoint, tmp_path, cache_dtype):
    logs, results = {}, {}
    for switch in ("off", "on"):
        script, path = Path(__file__).with_name("generate.py"), tmp_path / f"{switch}.pt"
        logs[switch] = run_python(script, checkpoint, cache_dtype, path, switch=switch)
        results[switch] = torch.load(path)
    assert_ours_ran(logs["on"])
    errors = []
    for host_logits, our_logits in zip(results["off"], results["on"], strict=True):
        for host_row, our_row in zip(host_logits, our_logits, strict=True):
            errors.append(relative_error(our_row, host_row))
            if host_row.argmax() != our_row.argmax():
                break  # A near tie between random weights; later rows continue other texts.
    # The median, because in a model with experts rounding flips the router for a few tokens.
    assert len(errors) >= 4 * len(results["on"])
    assert torch.tensor(errors).median() < (0.065 if cache_dtype == "fp8" else 0.03)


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
    assert_ours_ran(log.read_text())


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
