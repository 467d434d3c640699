"""Eight layers of one rank of each Kimi model, at true widths, as configs for dummy weights."""

from typing import Any

Config = dict[str, Any]

_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def kimi_linear_tp2() -> Config:
    return _text(heads=16) | {
        "hidden_size": 2304,
        "hidden_act": "silu",
        "num_experts": 256,
        "num_experts_per_token": 8,
        "num_shared_experts": 1,
        "moe_intermediate_size": 512,
        "routed_scaling_factor": 2.446,
    }


def k3_tp8() -> Config:
    return _k3(experts=896, chosen=16, width=384, shared=2)


def k3_ep8() -> Config:
    """The rank's own 112 experts, of which a token takes two on average."""
    return _k3(experts=112, chosen=2, width=3072, shared=None)


def _k3(experts: int, chosen: int, width: int, shared: int | None) -> Config:
    text = _text(heads=12, gate_lower_bound=-5.0, use_full_rank_gate=True) | {
        "hidden_size": 7168,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "attn_res_block_size": 12,
        "q_lora_rank": 1536,
        "mla_use_output_gate": True,
        "num_experts": experts,
        "num_experts_per_token": chosen,
        "num_shared_experts": shared,
        "moe_intermediate_size": width,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
        },
    }
    # Without this outer config vLLM picks another, slower quantization method.
    outer = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}
    return outer | _TOKENS | {"dtype": "bfloat16", "text_config": text}


def _text(heads: int, **gate: Any) -> Config:
    kda = {"kda_layers": [1, 2, 3, 5, 6, 7], "full_attn_layers": [4, 8], "num_heads": heads}
    return _TOKENS | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": "bfloat16",
        "vocab_size": 20480,
        "num_hidden_layers": 8,
        "first_k_dense_replace": 0,
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "linear_attn_config": kda | {"head_dim": 128, "short_conv_kernel_size": 4} | gate,
        "head_dim": 128,  # Unused, but transformers rejects the odd one that it would derive.
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
    }
