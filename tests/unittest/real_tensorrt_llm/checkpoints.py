"""Small random checkpoints that TensorRT-LLM can load, and their logits without it."""

import json

import torch

from trtllm_kimi import LLM, KvCacheConfig, SamplingParams
from trtllm_kimi.model.random_checkpoint import K3_TP8, SMALL, write_random_checkpoint
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

# One rank's attention, and experts of the true widths, which the host's kernels may insist on.
K3_SIZES = {
    **K3_TP8,
    "num_experts": 32,
    "num_experts_per_token": 16,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_UNQUANTIZED = ("self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head")


def write_k3(folder, sizes=K3_SIZES):
    """Four layers, three with experts, as the text model: the host's other class needs vision."""
    write_random_checkpoint(folder, **sizes, max_position_embeddings=512)
    config = json.loads((folder / "config.json").read_text())["text_config"]
    config |= {"moe_router_activation_func": "sigmoid", "moe_renormalize": True}
    config["quantization_config"] |= {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP4}},
        "ignore": [f"re:.*{name}.*" for name in _UNQUANTIZED],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def k3_logits(folder, sequences):
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    settings = {"dtype": "float32", "max_batch_size": 4, "max_seq_len": 512}
    cache = KvCacheConfig(free_gpu_memory_fraction=0.05)
    with force_tier(Tier.REFERENCE), LLM(folder, kv_cache_config=cache, **settings) as llm:
        return [result.context_logits for result in llm.generate(sequences, params)]


def write_deepseek(folder):
    """Two dense layers of DeepSeek-V3, with the random K3's tokenizer."""
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    write_random_checkpoint(folder, **SMALL)
    sizes = {"vocab_size": 258, "hidden_size": 1024, "intermediate_size": 1024}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 16}
    torch.manual_seed(0)
    config = DeepseekV3Config(**sizes, initializer_range=0.04, bos_token_id=256, eos_token_id=257)
    DeepseekV3ForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@torch.inference_mode()
def deepseek_logits(folder, sequences):
    from transformers import DeepseekV3ForCausalLM

    model = DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [model(torch.tensor([tokens])).logits[0] for tokens in sequences]
