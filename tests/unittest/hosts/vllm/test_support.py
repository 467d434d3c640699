"""What the plugin leaves to vLLM, and that having it installed harms nothing."""

import functools
import subprocess
import sys
from types import SimpleNamespace as Fields

import pytest
import torch

from trtllm_kimi.hosts.vllm import support

REFUSALS = {
    "model": support.model_refusal,
    "kda_prefill": functools.partial(support.kda_refusal, op="kda_prefill"),
    "kda_decode": functools.partial(support.kda_refusal, op="kda_decode"),
    "mla": support.mla_refusal,
    "experts": support.experts_refusal,
}
DRAFTS = Fields(enable_adaptive_verification=False)
DATA_PARALLEL = {
    "parallel_config.enable_expert_parallel": True,
    "parallel_config.data_parallel_size": 2,
}


def k3_on_16_ranks():
    text = Fields(kv_lora_rank=512, qk_rope_head_dim=64, moe_intermediate_size=3072)
    text.linear_attn_config = {"head_dim": 128, "short_conv_kernel_size": 4}
    text.hidden_act, text.activation_situ_beta, text.activation_situ_linear_beta = "situ", 4.0, 25.0
    parallel = Fields(tensor_parallel_size=16, data_parallel_size=1, decode_context_parallel_size=1)
    parallel.enable_eplb = parallel.enable_expert_parallel = False
    parallel.all2all_backend = "allgather_reducescatter"
    model = Fields(hf_text_config=text, dtype=torch.bfloat16, enable_cumem_allocator=False)
    cache = Fields(cache_dtype="fp8", block_size=16)
    cache.mamba_cache_dtype = cache.mamba_ssm_cache_dtype = "auto"
    return Fields(
        model_config=model,
        cache_config=cache,
        parallel_config=parallel,
        attention_config=Fields(backend=None, backend_per_kind={}),
        kernel_config=Fields(moe_backend="auto"),
        offload_config=Fields(uva=Fields(cpu_offload_gb=0)),
        quant_config=Fields(get_name=lambda: "mxfp4"),
        additional_config={},
        speculative_config=None,
        lora_config=None,
        weight_transfer_config=None,
    )


@pytest.mark.parametrize(
    ("changes", "left", "cause"),
    [
        ({}, "", ""),
        (DATA_PARALLEL | {"speculative_config": DRAFTS}, "", ""),
        ({"parallel_config.decode_context_parallel_size": 2}, "", ""),
        ({"attention_config.backend": Fields(name="TRTLLM_KIMI_MLA")}, "", ""),
        ({"model_config.hf_text_config.dsa_config": {}}, "model", "sparse"),
        ({"model_config.dtype": torch.float16}, "model", "float16"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, "model", "latency"),
        ({"additional_config": {"kda_prefill_backend": "flashkda"}}, "kda_prefill", "flashkda"),
        ({"cache_config.mamba_ssm_cache_dtype": "float16"}, "kda_prefill kda_decode", "float16"),
        ({"attention_config.backend": Fields(name="FLASHMLA")}, "mla", "FLASHMLA"),
        ({"cache_config.cache_dtype": "fp8_ds_mla"}, "mla", "fp8_ds_mla"),
        ({"speculative_config": Fields(enable_adaptive_verification=True)}, "mla", "adaptive"),
        (
            {"speculative_config": DRAFTS, "parallel_config.decode_context_parallel_size": 2},
            *("mla", "context parallelism"),
        ),
        ({"quant_config": None}, "experts", "MXFP4"),
        ({"kernel_config.moe_backend": "marlin"}, "experts", "marlin"),
        ({"weight_transfer_config": Fields()}, "experts", "updated"),
        ({"offload_config.uva.cpu_offload_gb": 60}, "experts", "offloaded"),
        ({"model_config.enable_cumem_allocator": True}, "experts", "sleep mode"),
        ({"lora_config": Fields()}, "experts", "LoRA"),
        ({"parallel_config.enable_eplb": True}, "experts", "balancing"),
        ({"parallel_config.tensor_parallel_size": 64}, "experts", "multiple of 32"),
        (DATA_PARALLEL | {"parallel_config.all2all_backend": "nixl_ep"}, "experts", "nixl_ep"),
    ],
)
def test_an_option_leaves_only_its_own_part_to_vllm(changes, left, cause):
    config = k3_on_16_ranks()
    for path, value in changes.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, config), name, value)
    reasons = {part: reason for part, refusal in REFUSALS.items() if (reason := refusal(config))}
    assert list(reasons) == left.split()
    assert all(cause in reason for reason in reasons.values())


@pytest.mark.parametrize(
    ("replay", "k3", "drafts", "ops", "cause"),
    [
        (True, True, 15, ["kda_decode", "kda_prefill"], None),
        (False, True, 3, ["kda_decode", "kda_prefill"], "--use-replayssm"),
        (True, False, 3, ["kda_decode", "kda_prefill"], "Kimi K3"),
        (True, True, 16, ["kda_decode", "kda_prefill"], "at most 15 drafts"),
        (True, True, 3, ["kda_decode"], "our prefill"),
    ],
)
def test_drafts_are_ours_only_where_vllm_replays_them(replay, k3, drafts, ops, cause):
    config = k3_on_16_ranks()
    config.cache_config.use_kda_recoverssm, config.num_speculative_tokens = replay, drafts
    config.model_config.hf_text_config.linear_attn_config["use_full_rank_gate"] = k3
    reason = support.verify_refusal(config, ops)
    assert reason is None if cause is None else cause in reason


@pytest.mark.parametrize(
    ("vllm", "cause"),
    [("None", "import of vllm halted"), ("SimpleNamespace(__version__='0.36.0')", "not 0.36.0")],
)
def test_registering_never_raises_and_loads_no_torch(vllm, cause):
    code = f"""
import sys
from types import SimpleNamespace
sys.modules["vllm"] = {vllm}
from trtllm_kimi.hosts.vllm import register
register()
register()
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    [line] = done.stderr.splitlines()
    assert "leaving every model to vLLM" in line and cause in line
