"""A checkpoint's `config.json`: the keys that the text model needs, checked."""

import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from trtllm_kimi.json_files import describe, read_object
from trtllm_kimi.log import warn_once
from trtllm_kimi.model.fields import CheckedFields

MODEL_TYPES = ("kimi_k3", "kimi_linear")
MXFP4_FORMAT = "mxfp4-pack-quantized"
MXFP4_GROUP = 32


def _check_float32(value: float) -> float:
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= abs(value) <= limits.max:
        raise ValueError(f"{value} is outside the range of float32")
    return value


# Far beyond any model's, yet so low that no weight's size in bytes overflows 64 bits.
_Size = Annotated[int, Field(gt=0, le=2**20)]
_Heads = Annotated[int, Field(gt=0, le=2**16)]
_Positive = Annotated[float, Field(gt=0), AfterValidator(_check_float32)]
_Negative = Annotated[float, Field(lt=0), AfterValidator(_check_float32)]


class _Section(CheckedFields):
    model_config = ConfigDict(extra="ignore")


class LinearAttentionConfig(_Section):
    """The `linear_attn_config` section. Its layer numbers start at 1."""

    kda_layers: tuple[int, ...]
    full_attn_layers: tuple[int, ...]
    num_heads: _Heads
    head_dim: Literal[64, 128, 256]
    short_conv_kernel_size: Annotated[_Size, Field(gt=1)]
    gate_lower_bound: _Negative | None = None
    use_full_rank_gate: bool = False


class ModelConfig(_Section):
    """The text model, under the checkpoint's key names. A `Literal` lists what is supported."""

    vocab_size: _Size
    hidden_size: _Size
    num_hidden_layers: _Size
    rms_norm_eps: _Positive
    eos_token_id: tuple[int, ...] = ()
    tie_word_embeddings: Literal[False] = False
    attn_res_block_size: _Size | None = None
    quantization_config: dict[str, Any] | None = None

    linear_attn_config: LinearAttentionConfig

    num_attention_heads: _Heads
    q_lora_rank: _Size | None = None
    kv_lora_rank: Literal[512]
    qk_nope_head_dim: _Size
    qk_rope_head_dim: Literal[64]
    v_head_dim: _Size
    mla_use_nope: Literal[True]
    mla_use_output_gate: bool = False

    hidden_act: Literal["silu", "situ"]
    activation_situ_beta: _Positive | None = None
    activation_situ_linear_beta: _Positive | None = None
    intermediate_size: _Size
    first_k_dense_replace: NonNegativeInt

    num_experts: _Size
    num_experts_per_token: _Size
    num_shared_experts: _Size
    moe_intermediate_size: _Size
    routed_expert_hidden_size: _Size | None = None
    latent_moe_use_norm: bool = False
    routed_scaling_factor: _Positive = 1.0
    moe_renormalize: bool = True
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    num_expert_group: Literal[1] = 1

    @property
    def has_mxfp4_experts(self) -> bool:
        return self.quantization_config is not None

    @property
    def expert_hidden_size(self) -> int:
        """The width that the routed experts read and write."""
        return self.routed_expert_hidden_size or self.hidden_size

    @property
    def kda_layers(self) -> list[int]:
        """The KDA layers, counted from 0."""
        return sorted(number - 1 for number in self.linear_attn_config.kda_layers)

    @property
    def mla_layers(self) -> list[int]:
        """The MLA layers, counted from 0."""
        return sorted(number - 1 for number in self.linear_attn_config.full_attn_layers)

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _list_end_ids(cls, value: Any) -> Any:
        return () if value is None else value if isinstance(value, list | tuple) else (value,)

    @field_validator("quantization_config")
    @classmethod
    def _check_quantization(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value and value.get("format") != MXFP4_FORMAT:
            found = {key: value[key] for key in ("quant_method", "format") if key in value}
            raise ValueError(
                f"unsupported quantization {found or reprlib.repr(value)}: weights must be "
                f"unquantized, or have routed experts in the format {MXFP4_FORMAT!r}"
            )
        return value or None

    @model_validator(mode="after")
    def _check_consistency(self) -> "ModelConfig":
        layers = sorted(self.kda_layers + self.mla_layers)
        if len(layers) != self.num_hidden_layers or layers != list(range(len(layers))):
            raise ValueError(
                "kda_layers and full_attn_layers must together name each layer "
                f"from 1 to num_hidden_layers ({self.num_hidden_layers}) once"
            )
        if self.num_experts_per_token > self.num_experts:
            raise ValueError(
                f"num_experts_per_token ({self.num_experts_per_token}) "
                f"exceeds num_experts ({self.num_experts})"
            )
        betas = (self.activation_situ_beta, self.activation_situ_linear_beta)
        if self.hidden_act == "situ" and None in betas:
            raise ValueError("situ needs activation_situ_beta and activation_situ_linear_beta")
        widths = (self.expert_hidden_size, self.moe_intermediate_size)
        if self.has_mxfp4_experts and any(width % MXFP4_GROUP for width in widths):
            raise ValueError(f"MXFP4 expert widths {widths} must be multiples of {MXFP4_GROUP}")
        return self


def read_config(model_dir: Path) -> ModelConfig:
    """Read K3's nested or Kimi Linear's flat `config.json`, and refuse any other model."""
    path = model_dir / "config.json"
    if not model_dir.is_dir():
        raise FileNotFoundError(f"{model_dir} is not a folder; models are read from local disk")
    if not path.is_file():
        raise FileNotFoundError(f"{model_dir} has no config.json")
    outer = read_object(path)
    text = outer.get("text_config") or {}
    if not isinstance(text, dict):
        raise ValueError(f"{path}: text_config must be an object, got {reprlib.repr(text)}")
    keys = outer | {key: value for key, value in text.items() if value is not None}

    model_types = (outer.get("model_type"), keys.get("model_type"))  # The whole's, and the text's.
    if "kimi_k31" in model_types or keys.get("dsa_config") is not None:
        raise ValueError(f"{path}: Kimi K3.1's sparse MLA (dsa_config) is not supported")
    for model_type in model_types:
        if model_type not in MODEL_TYPES:
            raise ValueError(f"{path}: model_type must be one of {MODEL_TYPES}, got {model_type!r}")
    try:
        config = ModelConfig.model_validate(keys)
    except ValidationError as error:
        raise ValueError(f"{path}: {describe(error)}") from None
    # Not an error: a model cut down for tests often keeps the id of the original.
    if strays := [i for i in config.eos_token_id if not 0 <= i < config.vocab_size]:
        warn_once(
            f"{path}: eos_token_id {strays[0]} is outside the vocabulary of {config.vocab_size}, "
            "so it will end no request"
        )
    return config
