"""The golden checkpoints through the double, with the plugin."""

import importlib
import os

import pytest
import torch
from safetensors.torch import load_file

from tests.host_double import CONV_HOOK, NEWER
from tests.host_double.cache import KVCacheManagerV2
from tests.host_double.decoder import Decoder
from tests.host_double.engine import PADDING
from tests.host_double.worker import STAGE_OPS
from tests.numerics import relative_error
from trtllm_kimi.executor.cross_check import row_errors
from trtllm_kimi.hosts.settings import OPS, variable
from trtllm_kimi.ops.runtime.tiers import Tier, capability, record_tiers

ALL_OPS = {"kda_prefill", "kda_decode", "mla_decode", "routed_experts", "attention_residual"}
# The worst relative error of a row of logits, of a whole case, and of an attention module.
LIMITS = {False: (0.05, 0.03, 0.02), True: (0.13, 0.065, 0.07)}

pytestmark = pytest.mark.parametrize(
    ("device", "fp8", "host"),
    [
        pytest.param("cpu", False, CONV_HOOK, id="cpu"),
        pytest.param("cuda", False, NEWER, id="bf16", marks=pytest.mark.gpu),
        pytest.param("cuda", False, CONV_HOOK, id="bf16, conv hook", marks=pytest.mark.gpu),
        pytest.param("cuda", True, CONV_HOOK, id="fp8, conv hook", marks=pytest.mark.gpu),
    ],
    indirect=["host"],
)


def load(folder, device, fp8):
    os.environ |= {"TRTLLM_KIMI_STRICT": "1", "TRTLLM_KIMI_SELF_CHECK": "off"}
    importlib.import_module("trtllm_kimi_plugin")
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    decoder = Decoder(folder, device=device, dtype=dtype, fp8=fp8, manager=KVCacheManagerV2)
    return decoder, load_file(folder / "expected.safetensors", device=device)


def assert_kernels(taken, ops, device):
    assert set(taken) - STAGE_OPS == ops
    if device == "cuda":
        assert all(Tier.REFERENCE not in tiers for tiers in taken.values()), taken
        if capability(torch.device("cuda")) == (9, 0):
            assert all(taken[op] == {Tier.HOPPER} for op in ops - {"attention_residual"}), taken


@pytest.mark.parametrize("switch", ["on", "off"])
def test_k3_gives_its_logits_and_tokens(shared_dir, device, fp8, switch):
    """Prompts are cut across mixed steps. With every op off, K3 runs on the double's own."""
    os.environ |= {variable(op): switch for op in OPS}
    decoder, golden = load(shared_dir / "golden" / "kimi-k3-tiny", device, fp8)
    cases = range(6) if device == "cuda" else (1, 4)
    prompts = {i: golden[f"case{i}.input_ids"].tolist() for i in cases}
    decoder.tokens = {i: prompts[i] + golden[f"case{i}.greedy_ids"].tolist()[:-1] for i in cases}
    rows = {i: [] for i in cases}
    with record_tiers() as taken:
        while running := [i for i in cases if decoder.cached[i] < len(decoder.tokens[i])]:
            left = {i: len(prompts[i]) - decoder.cached[i] for i in running}
            contexts = {i: min(count, 61) for i, count in left.items() if count > 0}
            generations = [i for i in running if i not in contexts]
            logits = decoder.step(contexts, (*generations, PADDING))[:-1].float()
            parts = logits.split([*contexts.values(), *[1] * len(generations)])
            for i, part in zip((*contexts, *generations), parts, strict=True):
                rows[i].append(part)
    assert_kernels(taken, ALL_OPS if switch == "on" else set(), device)
    got, expected = [torch.cat(rows[i]) for i in cases], [golden[f"case{i}.logits"] for i in cases]
    worst_row = row_errors(torch.cat(got), torch.cat(expected)).max().item()
    worst_case = max(map(relative_error, got, expected))
    print(f"worst row {worst_row:.2g}, worst case {worst_case:.2g}")
    assert worst_row < LIMITS[fp8][0] and worst_case < LIMITS[fp8][1]
    for i, logits in zip(cases, got, strict=True):
        assert torch.equal(logits[-16:].argmax(1), golden[f"case{i}.greedy_ids"])


@pytest.mark.parametrize("name", ["kimi-k3-tiny", "kimi-linear-tiny"])
def test_the_attention_layers_give_their_outputs_and_states(shared_dir, device, fp8, name):
    """The host has no Kimi Linear model, but its layers take that one's gates."""
    decoder, golden = load(shared_dir / "golden" / name, device, fp8)
    outputs, start = {1: [], 3: []}, 0
    with record_tiers() as taken:
        for count in (70, 72, *[1] * 8):
            decoder.prepare({2: count} if count > 1 else {}, (2,) if count == 1 else ())
            for layer, parts in outputs.items():
                x = golden[f"layer{layer}.attn_in"][start : start + count]
                parts.append(decoder.attention(layer, x.to(decoder.config.dtype)))
            start += count
    assert_kernels(taken, {"kda_prefill", "kda_decode", "mla_decode"}, device)
    for layer, limit in ((1, LIMITS[False][2]), (3, LIMITS[fp8][2])):
        got, expected = torch.cat(outputs[layer]), golden[f"layer{layer}.attn_out"]
        errors = relative_error(got[:-8], expected[:-8]), relative_error(got[-8:], expected[-8:])
        print(f"layer {layer}: prefill {errors[0]:.2g}, decode {errors[1]:.2g}")
        assert max(errors) < limit
    cache = decoder.manager.mamba_layer_cache(1)
    assert relative_error(cache.temporal[2], golden["layer1.state"]) < LIMITS[False][2]
    assert relative_error(cache.conv[2], golden["layer1.conv_state"][:, 1:]) < LIMITS[False][2]
