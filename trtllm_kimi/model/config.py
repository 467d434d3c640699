"""A checkpoint's `config.json`: the keys that the text model needs, checked."""

import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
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


def _list_ids(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


# Far beyond any model's, yet so low that no weight's size in bytes overflows 64 bits.
_Size = Annotated[int, Field(gt=0, le=2**20)]
_Width = Annotated[_Size, Field(multiple_of=2)]
_Heads = Annotated[int, Field(gt=0, le=2**16)]
# Ten times K3's and more. The model is built, and its tensors listed, in time to these.
_Layers = Annotated[int, Field(gt=0, le=1024)]
_Experts = Annotated[int, Field(gt=0, le=16384)]
_Ids = Annotated[tuple[int, ...], BeforeValidator(_list_ids)]
_Positive = Annotated[float, Field(gt=0), AfterValidator(_check_float32)]
_Negative = Annotated[float, Field(lt=0), AfterValidator(_check_float32)]


def _named(*names: str, **field: Any) -> Any:
    """A key as Moonshot spells it, and then as transformers does."""
    return Field(validation_alias=AliasChoices(*names), **field)


class _Section(CheckedFields):
    model_config = ConfigDict(extra="ignore")


_SectionT = TypeVar("_SectionT", bound=_Section)


class _TransformersKeys(_Section):
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...]
    linear_num_heads: int
    linear_head_dim: int
    linear_conv_kernel_dim: int


class _GenerationConfig(_Section):
    eos_token_id: _Ids = ()


class LinearAttentionConfig(_Section):
    """The `linear_attn_config` section. Its layer numbers start at 1."""

    kda_layers: tuple[int, ...]
    full_attn_layers: tuple[int, ...]
    num_heads: _Heads
    head_dim: _Width
    short_conv_kernel_size: Annotated[_Size, Field(gt=1)]
    gate_lower_bound: _Negative | None = None
    use_full_rank_gate: bool = False


class ModelConfig(_Section):
    """The text model, under the checkpoint's key names. A `Literal` lists what is supported."""

    vocab_size: _Size
    hidden_size: _Size
    num_hidden_layers: _Layers
    rms_norm_eps: _Positive
    eos_token_id: _Ids = ()
    tie_word_embeddings: Literal[False] = False
    attn_res_block_size: _Size | None = None
    quantization_config: dict[str, Any] | None = None

    linear_attn_config: LinearAttentionConfig

    num_attention_heads: _Heads
    q_lora_rank: _Size | None = None
    kv_lora_rank: _Width
    qk_nope_head_dim: _Size
    qk_rope_head_dim: _Width
    v_head_dim: _Size
    mla_use_nope: Literal[True]
    mla_use_output_gate: bool = False

    hidden_act: Literal["silu", "situ"]
    activation_situ_beta: _Positive | None = None
    activation_situ_linear_beta: _Positive | None = None
    intermediate_size: _Size
    first_k_dense_replace: NonNegativeInt

    num_experts: _Experts = _named("num_experts", "num_local_experts")
    num_experts_per_token: _Size = _named("num_experts_per_token", "num_experts_per_tok")
    num_shared_experts: _Size = _named("num_shared_experts", "n_shared_experts")
    moe_intermediate_size: _Size
    routed_expert_hidden_size: _Size | None = None
    latent_moe_use_norm: bool = False
    routed_scaling_factor: _Positive = 1.0
    moe_renormalize: bool = _named("moe_renormalize", "norm_topk_prob", default=True)
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    num_expert_group: Literal[1] = _named("num_expert_group", "n_group", default=1)

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a request: those of `eos_token_id` that are in the vocabulary."""
        return [token for token in self.eos_token_id if 0 <= token < self.vocab_size]

    @property
    def latent_row_width(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim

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
    """Read K3's nested or Kimi Linear's flat `config.json`, and refuse any other model.

    The end ids of `generation_config.json` are added to its own.
    """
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
    config = _validate(ModelConfig, _from_layer_types(keys, path) | keys, path)
    if (generation_path := model_dir / "generation_config.json").is_file():
        generation = _validate(_GenerationConfig, read_object(generation_path), generation_path)
        end_ids = tuple(dict.fromkeys(config.eos_token_id + generation.eos_token_id))
        config = config.model_copy(update={"eos_token_id": end_ids})
    # Not an error: a model cut down for tests often keeps the id of the original.
    if strays := [token for token in config.eos_token_id if token not in config.end_ids]:
        warn_once(
            f"{model_dir}: eos_token_id {strays[0]} is outside the vocabulary of "
            f"{config.vocab_size}, so it will end no request"
        )
    return config


def _validate(section: type[_SectionT], keys: dict[str, Any], path: Path) -> _SectionT:
    try:
        return section.model_validate(keys)
    except ValidationError as error:
        raise ValueError(f"{path}: {describe(error)}") from None


def _from_layer_types(keys: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return Moonshot's keys for a config that transformers made from nothing, without them."""
    if "linear_attn_config" in keys or "layer_types" not in keys:
        return {}
    own = _validate(_TransformersKeys, keys, path)
    dense = own.mlp_layer_types.count("dense")
    if "sparse" in own.mlp_layer_types[:dense]:
        raise ValueError(f"{path}: mlp_layer_types must have its dense layers first")
    layers = list(enumerate(own.layer_types, 1))
    section = {
        "kda_layers": [number for number, kind in layers if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in layers if kind == "full_attention"],
        "num_heads": own.linear_num_heads,
        "head_dim": own.linear_head_dim,
        "short_conv_kernel_size": own.linear_conv_kernel_dim,
    }
    return {"linear_attn_config": section, "first_k_dense_replace": dense, "mla_use_nope": True}
