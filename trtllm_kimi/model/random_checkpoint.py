"""A K3-shaped checkpoint of seeded random weights, for the demo and the benchmarks."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from trtllm_kimi.model.checkpoint import SINGLE_FILE
from trtllm_kimi.model.config import MXFP4_FORMAT, MXFP4_GROUP, ModelConfig, read_config
from trtllm_kimi.model.tensor_names import TEXT_PREFIX

_BOS, _EOS = 256, 257  # The ids before them are bytes.
_A_LOG_LENGTH = 128  # K3 pads it with zeros.
_E2M1_RMS = 2.93
_WRITERS = tuple(  # Of the hidden state.
    f"{module}_proj.weight" for module in (".o", "mlp.down", "experts.down", "routed_expert_up")
)
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}[EOS]{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

# K3's attention on one of eight tensor-parallel ranks, and sizes that suit a CPU.
K3_TP8 = {"hidden_size": 7168, "num_heads": 12, "q_lora_rank": 1536}
SMALL = {"hidden_size": 128, "num_heads": 2, "q_lora_rank": 64}

Shapes = Iterator[tuple[str, tuple[int, ...]]]


def make_empty_folder(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; choose a new folder for the checkpoint")
    folder.mkdir(parents=True, exist_ok=True)


def write_random_checkpoint(
    folder: Path, hidden_size: int, num_heads: int, q_lora_rank: int, **changes: Any
) -> None:
    """Write three KDA layers and one MLA layer in K3's format, with a byte-level tokenizer.

    `changes` replace keys of the text model's config.
    """
    make_empty_folder(folder)
    config = _config(hidden_size, num_heads, q_lora_rank)
    config["text_config"] |= changes
    files = {"config.json": config, **_tokenizer_files()}
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")

    generator, model = torch.Generator().manual_seed(0), read_config(folder)
    tensors = {
        TEXT_PREFIX + name: _random_tensor(name, shape, generator)
        for name, shape in _model_shapes(model)
    }
    if model.num_experts_per_token < model.num_experts < hidden_size:
        _route_by_token(tensors, model, generator)
    try:
        save_file(tensors, folder / SINGLE_FILE, metadata={"format": "pt"})
    except SafetensorError as error:  # Its name for a full disk.
        raise OSError(f"cannot write {folder / SINGLE_FILE}: {error}") from None


def _route_by_token(
    tensors: dict[str, torch.Tensor], config: ModelConfig, generator: torch.Generator
) -> None:
    """Give each token id random experts, by a margin that no rounding can cross.

    A flipped route would swamp the kernels' error in a comparison of two runs. So each expert gets
    a hidden channel that only the embedding writes, and which is positive if the token takes it.
    """
    experts = config.num_experts
    for name, tensor in tensors.items():
        if name.endswith("embed_tokens.weight"):
            places = torch.rand(len(tensor), experts, generator=generator).argsort(1)
            signs = torch.where(places < config.num_experts_per_token, 1, -1)
            tensor[:, :experts] = signs * (0.5 + tensor[:, :experts].abs() / 2)
        elif name.endswith("gate.weight"):
            tensor.zero_().fill_diagonal_(1)
        elif name.endswith("correction_bias"):
            tensor.zero_()
        elif name.endswith(_WRITERS):
            tensor[:experts] = 0


def _config(hidden_size: int, num_heads: int, q_lora_rank: int) -> dict[str, Any]:
    special_ids = {"bos_token_id": _BOS, "eos_token_id": _EOS}
    text_config = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": "bfloat16",
        "vocab_size": _EOS + 1,
        "hidden_size": hidden_size,
        "num_hidden_layers": 4,
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "attn_res_block_size": 2,
        "linear_attn_config": {
            "kda_layers": [1, 2, 3],
            "full_attn_layers": [4],
            "num_heads": num_heads,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads,
        "q_lora_rank": q_lora_rank,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "intermediate_size": 256,
        "first_k_dense_replace": 1,
        "num_experts": 2,
        "num_experts_per_token": 2,
        "num_shared_experts": 2,
        "moe_intermediate_size": 64,
        "routed_expert_hidden_size": 64,
        "latent_moe_use_norm": True,
        "quantization_config": {"quant_method": "compressed-tensors", "format": MXFP4_FORMAT},
    }
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": text_config | special_ids,
    } | special_ids


def _tokenizer_files() -> dict[str, dict[str, Any]]:
    """A tokenizer with no merges, whose ids are the text's UTF-8 bytes."""
    special = {"[BOS]": _BOS, "[EOS]": _EOS}
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | special
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    return {
        "tokenizer.json": {"added_tokens": [], "model": model, "decoder": {"type": "ByteFallback"}},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "[BOS]",
            "eos_token": "[EOS]",
            "chat_template": _CHAT_TEMPLATE,
        },
    }


def _model_shapes(config: ModelConfig) -> Shapes:
    hidden = config.hidden_size
    yield "model.embed_tokens.weight", (config.vocab_size, hidden)
    yield "lm_head.weight", (config.vocab_size, hidden)
    yield "model.norm.weight", (hidden,)
    yield from _under("model.output_attn_res_", _residual_shapes(config))
    for index in range(config.num_hidden_layers):
        yield from _under(f"model.layers.{index}.", _layer_shapes(config, index))


def _layer_shapes(config: ModelConfig, index: int) -> Shapes:
    hidden = config.hidden_size
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    yield from _under("self_attention_res_", _residual_shapes(config))
    yield from _under("mlp_res_", _residual_shapes(config))
    attention = _kda_shapes if index in config.kda_layers else _mla_shapes
    yield from _under("self_attn.", attention(config))
    if index < config.first_k_dense_replace:
        yield from _under("mlp.", _mlp_shapes(hidden, config.intermediate_size))
    else:
        yield from _under("block_sparse_moe.", _moe_shapes(config))


def _residual_shapes(config: ModelConfig) -> Shapes:
    if config.attn_res_block_size is not None:
        yield "norm.weight", (config.hidden_size,)
        yield "proj.weight", (1, config.hidden_size)


def _kda_shapes(config: ModelConfig) -> Shapes:
    kda, hidden = config.linear_attn_config, config.hidden_size
    width = kda.num_heads * kda.head_dim
    for name in "qkv":
        yield f"{name}_proj.weight", (width, hidden)
        yield f"{name}_conv1d.weight", (width, 1, kda.short_conv_kernel_size)
    yield "f_a_proj.weight", (kda.head_dim, hidden)
    yield "f_b_proj.weight", (width, kda.head_dim)
    yield "b_proj.weight", (kda.num_heads, hidden)
    yield "g_proj.weight", (width, hidden)
    yield "A_log", (kda.num_heads,)
    yield "dt_bias", (width,)
    yield "o_norm.weight", (kda.head_dim,)
    yield "o_proj.weight", (hidden, width)


def _mla_shapes(config: ModelConfig) -> Shapes:
    heads, hidden, latent = config.num_attention_heads, config.hidden_size, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    assert config.q_lora_rank is not None
    yield "q_a_proj.weight", (config.q_lora_rank, hidden)
    yield "q_a_layernorm.weight", (config.q_lora_rank,)
    yield "q_b_proj.weight", (heads * (nope + rope), config.q_lora_rank)
    yield "kv_a_proj_with_mqa.weight", (latent + rope, hidden)
    yield "kv_a_layernorm.weight", (latent,)
    yield "kv_b_proj.weight", (heads * (nope + value), latent)
    yield "g_proj.weight", (heads * value, hidden)
    yield "o_proj.weight", (hidden, heads * value)


def _mlp_shapes(hidden: int, inner: int) -> Shapes:
    yield "gate_proj.weight", (inner, hidden)
    yield "up_proj.weight", (inner, hidden)
    yield "down_proj.weight", (hidden, inner)


def _moe_shapes(config: ModelConfig) -> Shapes:
    hidden, latent = config.hidden_size, config.expert_hidden_size
    inner = config.moe_intermediate_size
    yield "gate.weight", (config.num_experts, hidden)
    yield "gate.e_score_correction_bias", (config.num_experts,)
    yield "routed_expert_down_proj.weight", (latent, hidden)
    yield "routed_expert_norm.weight", (latent,)
    yield "routed_expert_up_proj.weight", (hidden, latent)
    yield from _under("shared_experts.", _mlp_shapes(hidden, inner * config.num_shared_experts))
    matrices = {"w1": (inner, latent), "w3": (inner, latent), "w2": (latent, inner)}
    for expert in range(config.num_experts):
        for name, (rows, columns) in matrices.items():
            yield f"experts.{expert}.{name}.weight_packed", (rows, columns // 2)
            yield f"experts.{expert}.{name}.weight_scale", (rows, columns // MXFP4_GROUP)


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return ((prefix + name, shape) for name, shape in shapes)


def _random_tensor(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Draw values that keep activations near 1, and decays from almost none to the bound."""
    if name.endswith("weight_packed"):
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    if name.endswith("weight_scale"):
        exponent = -round(math.log2(_E2M1_RMS * math.sqrt(shape[1] * MXFP4_GROUP)))
        return torch.full(shape, 127 + exponent, dtype=torch.uint8)
    noise = torch.empty(shape).uniform_(-1, 1, generator=generator)
    if name.endswith("A_log"):
        return torch.nn.functional.pad(noise / 2, (0, _A_LOG_LENGTH - len(noise)))
    if name.endswith("dt_bias"):
        return 4 * noise - 4
    if name.endswith("norm.weight"):
        return (1 + noise / 8).bfloat16()
    if name == "lm_head.weight":  # So that greedy output is printable ASCII.
        noise[: ord(" ")] = noise[ord("~") + 1 :] = 0
    fan_in = 1 if "embed_tokens" in name else shape[-1]
    return noise.mul_(math.sqrt(3 / fan_in)).bfloat16()
