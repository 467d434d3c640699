"""The plugin in the real vLLM, on the golden checkpoints. Each engine takes about half a minute."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import vllm_runs
from tests.vllm_runs import (
    DRAFTS,
    VOCABULARY,
    copy_golden,
    golden_cases,
    in_new_process,
    move_experts,
    set_scales,
)
from trtllm_kimi.cli import main

pytestmark = [pytest.mark.hopper, pytest.mark.vllm]

# The relative error allowed in a row of logits, and in all of a case's rows.
BF16_LIMITS, FP8_LIMITS = (0.05, 0.03), (0.13, 0.065)
EAGER, FP8 = {"enforce_eager": True}, {"kv_cache_dtype": "fp8"}
CUT = {"max_num_batched_tokens": 40}
CHANNELS_FIRST = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}


def assert_close(logits, expected, arguments):
    row_limit, case_limit = FP8_LIMITS if "kv_cache_dtype" in arguments else BF16_LIMITS
    difference = logits - expected
    assert (difference.norm(dim=1) / expected.norm(dim=1)).max() <= row_limit
    assert difference.norm() / expected.norm() <= case_limit


def assert_goldens_are_served(golden, folder, arguments, change=None, variables=()):
    cases = golden_cases(golden)
    run = in_new_process(
        vllm_runs.run_goldens,
        *(copy_golden(golden, folder), arguments, [prompt for prompt, _, _ in cases], change),
        plugin=True,
        variables=variables,
    )
    for answers in (run["together"], run["staggered"]):
        for answer, (_, tokens, logits) in zip(answers, cases, strict=True):
            assert answer.tokens == tokens
            assert_close(answer.logits, logits, arguments)
    return run


def assert_ours_served(run, golden, arguments):
    """A graph's replay is no call, so decode is seen in the steps that also have a prefill."""
    ops = {"kda_prefill", "mla_decode"}
    if "speculative_config" not in arguments:
        ops.add("kda_decode")
    if "k3" in golden.name:
        ops.add("routed_experts")
    assert ops <= run["served by"].keys()
    assert set().union(*run["served by"].values()) == {"hopper"}, run["served by"]
    assert run["built late"] == []


@pytest.mark.parametrize(
    ("arguments", "variables", "change"),
    [
        pytest.param(EAGER | CUT, {}, move_experts, id="eager-cut-mapped"),
        pytest.param(FP8, CHANNELS_FIRST, None, id="graphs-fp8-ds"),
        pytest.param(DRAFTS, CHANNELS_FIRST, None, id="graphs-drafts-ds"),
        pytest.param(EAGER | CUT | FP8 | DRAFTS, {}, set_scales, id="eager-cut-fp8-scaled-drafts"),
    ],
)
def test_goldens(golden, tmp_path, arguments, variables, change):
    run = assert_goldens_are_served(golden, tmp_path, arguments, change, variables)
    assert_ours_served(run, golden, arguments)
    assert (run["drafts"] > 0) == ("speculative_config" in arguments)


def test_goldens_on_a_cache_that_vllm_sizes_itself(golden, tmp_path):
    """By default, graphs are captured with only the null block mapped, and the pools are rebound.

    vLLM sizes this cache from the free memory of the GPU, so run it with no other engine there.
    """
    sizing = {"kv_cache_memory_bytes": None, "enable_extensible_kv_cache": True}
    arguments = FP8 | sizing | {"gpu_memory_utilization": 0.2}
    run = assert_goldens_are_served(golden, tmp_path, arguments)
    assert_ours_served(run, golden, arguments)


def test_prefix_hits_and_preemption_agree_with_stock_vllm(golden, tmp_path):
    # With every expert chosen, rounding cannot change a route.
    folder = copy_golden(golden, tmp_path, num_experts_per_token=8)
    whole = {"max_num_batched_tokens": 2048}  # A block ends inside a step: that takes a snapshot.
    settings = [(whole, None), (whole | FP8, set_scales), (DRAFTS, None)]

    def start(arguments, change=None, plugin=True):
        return in_new_process(vllm_runs.run_long_prompts, folder, arguments, change, plugin=plugin)

    with ThreadPoolExecutor() as pool:
        started = pool.submit(start, EAGER | whole, plugin=False)
        runs = list(pool.map(start, *zip(*settings, strict=True)))
    stock = started.result()
    assert stock["served by"] == {}
    for run, (arguments, _) in zip(runs, settings, strict=True):
        for name in ("cold", "hit", "preempted"):
            for answer, expected in zip(run[name], stock[name], strict=True):
                assert_close(answer.logits, expected.logits, arguments)
        assert min(answer.cached for answer in run["hit"]) >= 768
        assert run["preemptions"] >= 3
        assert (run["drafts kept"] > 0) == ("speculative_config" in arguments)
        assert_ours_served(run, golden, arguments)


def test_the_shapes_of_one_rank_in_16_run_on_our_kernels(shared_dir, tmp_path):
    """No golden has 6 heads or 896 experts of 192. Warm-up holds them to the references."""
    golden = shared_dir / "golden" / "kimi-k3-tiny"
    kda = json.loads((golden / "config.json").read_text())["text_config"]["linear_attn_config"]
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "moe_intermediate_size": 192}
    sizes |= {"num_experts": 896, "num_experts_per_token": 16}
    folder = copy_golden(golden, tmp_path, linear_attn_config=kda | {"num_heads": 6}, **sizes)
    arguments = FP8 | {"load_format": "dummy"}
    prompts = [prompt for prompt, _, _ in golden_cases(golden)]
    run = in_new_process(vllm_runs.run_goldens, folder, arguments, prompts, plugin=True)
    assert all(answer.logits.isfinite().all() for answer in run["staggered"])
    assert_ours_served(run, golden, arguments)


def test_deepseek_takes_the_backend_by_name_and_is_otherwise_left_alone(tmp_path):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    config = DeepseekV3Config(
        vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.05, **sizes, **heads
    )
    DeepseekV3ForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    named = {"attention_backend": "TRTLLM_KIMI_MLA"}
    settings = [{}, named, named | FP8]

    def start(arguments):
        return in_new_process(vllm_runs.run_deepseek, tmp_path, arguments, plugin=True)

    with ThreadPoolExecutor() as pool:
        stock, *runs = pool.map(start, settings)
    assert stock["served by"] == {}
    for run, arguments in zip(runs, settings[1:], strict=True):
        assert run["served by"] == {"mla_decode": {"hopper"}}
        assert run["built late"] == []
        for answer, expected in zip(run["answers"], stock["answers"], strict=True):
            assert_close(answer.logits, expected.logits, arguments)


def test_loading_the_plugin_hands_over_names_and_nothing_else():
    """This much runs in each of vLLM's processes, whatever the model."""
    code = """
import sys, torch, vllm.plugins
vllm.plugins.load_general_plugins()
assert not torch.cuda.is_initialized()
print(vllm.ModelRegistry.models["KimiLinearForCausalLM"].module_name)
print(*sorted(name for name in sys.modules if name.startswith("trtllm_kimi.")))
"""
    *_, door, loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert door == "trtllm_kimi.hosts.vllm.model"
    assert loaded == "trtllm_kimi.hosts trtllm_kimi.hosts.vllm trtllm_kimi.log"


@contextlib.contextmanager
def vllm_serve(folder, log, *more):
    """Yield the address of a server with an FP8 cache, and vLLM's separate engine process."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"""--host 127.0.0.1 --port {port} --served-model-name kimi --kv-cache-dtype fp8
        --skip-tokenizer-init --language-model-only --max-model-len 4096 --max-num-seqs 8
        --logprobs-mode raw_logits --max-logprobs {VOCABULARY}
        --kv-cache-memory-bytes {256 << 20} --gpu-memory-utilization 0.005
        --worker-extension-cls trtllm_kimi.hosts.vllm.harness.Probe""".split()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags, *more]
    variables = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=variables) as server,
    ):
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def post(url, **body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def test_goldens_over_http(golden, tmp_path):
    cases, log = golden_cases(golden), tmp_path / "log"
    options = {"max_tokens": 16, "temperature": 0, "logprobs": VOCABULARY}
    options |= {"model": "kimi", "return_tokens_as_token_ids": True}
    # A backend that is named has to survive the way to the engine's process.
    named = ("--attention-backend", "TRTLLM_KIMI_MLA") if "linear" in golden.name else ()
    with vllm_serve(copy_golden(golden, tmp_path / "model"), log, *named) as address:
        [warm] = post(f"{address}/collective_rpc", method="kernel_use")["results"]
        reply = post(f"{address}/v1/completions", prompt=[case[0] for case in cases], **options)
        [used] = post(f"{address}/collective_rpc", method="kernel_use")["results"]
    for choice, (_, tokens, logits) in zip(reply["choices"], cases, strict=True):
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in tokens]
        tops = choice["logprobs"]["top_logprobs"]
        rows = [[top[f"token_id:{i}"] for i in range(VOCABULARY)] for top in tops]
        assert_close(torch.tensor(rows), logits, FP8)
    use = vllm_runs.kernel_use_between(warm, used)
    assert use["served by"]["kda_prefill"] == use["served by"]["mla_decode"] == {"hopper"}
    assert use["built late"] == []
    [line] = [line for line in log.read_text().splitlines() if "plugin, rank 0" in line]
    for part in ("fp8_cache", "kda_decode", "kda_prefill", "mla_decode"):
        assert f"{part}: trtllm_kimi" in line


def test_bench_compares_a_checkpoint_with_the_plugin_off_and_on(shared_dir, tmp_path):
    golden = shared_dir / "golden" / "kimi-k3-tiny"
    records = [{"prompt_token_ids": prompt} for prompt, _, _ in golden_cases(golden)]
    (tmp_path / "prompts.json").write_text(json.dumps(records))
    flags = f"""--skip-tokenizer-init --language-model-only --max-model-len 4096 --max-num-seqs 8
        --kv-cache-dtype fp8 --enforce-eager --max-num-batched-tokens 512
        --kv-cache-memory-bytes {256 << 20} --gpu-memory-utilization 0.005"""
    arguments = {
        "checkpoint": copy_golden(golden, tmp_path / "model"),
        "prompts": tmp_path / "prompts.json",
        "engine-args": flags,
        "output": tmp_path,
    }
    assert main(["bench", "vllm", *(f"--{name}={value}" for name, value in arguments.items())]) == 0
    steps, answers = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert {row["step"] for row in steps["rows"]} == {"prefill 512", "decode 1 x 1,024"}
    assert all(0 < row["KDA"] < row["busy"] and row["wall"] > 0 for row in steps["rows"])
    ours = answers["rows"][-1]
    assert ours["against vLLM"] == "ours" and int(ours["same tokens"].split()[0]) >= 96
    assert 0 < ours["mean log-probability gap"] < 0.2
