"""What users configure, under TensorRT-LLM's names. Its other options are refused by name."""

import numbers
import re
from typing import Annotated, Any, ClassVar, Literal, get_args

import torch
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from trtllm_kimi.executor import foreign_options
from trtllm_kimi.mamba import ProjectionConfig
from trtllm_kimi.model.fields import CheckedFields

_MOST_TOKENS = 2**30  # Lengths and cache rows are int32 on the device, with room to add to them.
_SNAPSHOT_INTERVAL = 1024
_LOGIT_SLICE = 256  # Enough rows to pay for reading the head's weights.


def _default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class _Settings(CheckedFields):
    model_config = ConfigDict(extra="forbid")
    foreign: ClassVar[foreign_options.Options]

    @model_validator(mode="before")
    @classmethod
    def _keep_our_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # In TensorRT-LLM, None asks for the default. Fields whose type has None keep it.
        return {
            name: value
            for name, value in foreign_options.keep_ours(
                given, cls.model_fields, cls.foreign
            ).items()
            if value is not None or type(None) in get_args(cls.model_fields[name].annotation)
        }


class SamplingParams(_Settings):
    """How one request chooses its tokens and when it stops."""

    foreign = foreign_options.SAMPLING

    max_tokens: int = Field(default=32, ge=1, description="The most tokens to generate.")
    temperature: float | None = Field(
        default=None,
        ge=0,
        description="0 is greedy. Unset, it is 1 with top_p or top_k, and otherwise 0.",
    )
    top_p: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Sample from the likeliest tokens that reach this mass.",
    )
    top_k: int | None = Field(
        default=None, ge=0, description="Sample from this many tokens at most. 0 is unset."
    )
    seed: int | None = Field(
        default=None, ge=0, description="Makes this request's sampling repeatable."
    )
    stop_token_ids: tuple[NonNegativeInt, ...] | None = Field(
        default=None, description="Ids that end the request. They are left out of its output."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the model's eos_token_id.")
    return_context_logits: bool = Field(default=False, description="Return the prompt's logits.")
    return_generation_logits: bool = Field(
        default=False, description="Return each output token's logits."
    )
    stop: tuple[Annotated[str, Field(min_length=1)], ...] | None = Field(
        default=None, description="Text that ends the request, and is left out of its output."
    )
    end_id: int | None = Field(
        default=None, ge=-1, description="Replaces the model's end ids; -1 leaves none."
    )
    pad_id: int | None = Field(default=None, description="Without effect: nothing is padded.")
    min_tokens: int | None = Field(
        default=None, ge=0, description="Nothing stops the request before this many tokens."
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        description="Score each output token, and this many of the likeliest in its place.",
    )
    prompt_logprobs: int | None = Field(
        default=None, ge=0, description="The same, for the token after each of the prompt's."
    )

    @property
    def is_greedy(self) -> bool:
        unset = self.temperature is None and self.top_p is None and not self.top_k
        return unset or self.temperature == 0 or self.top_k == 1

    @property
    def needs_context_logits(self) -> bool:
        return self.return_context_logits or self.prompt_logprobs is not None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _count_flags(cls, count: Any) -> Any:
        return (1 if count else None) if isinstance(count, bool) else count


class KvCacheConfig(_Settings):
    """The latent pages, the recurrent states and prefix reuse."""

    foreign = foreign_options.KV_CACHE

    dtype: Literal["auto", "fp8"] = Field(
        default="auto", description="'auto' is the model's dtype."
    )
    tokens_per_block: int = Field(
        default=64, ge=1, le=2**20, description="Rows in a page. Multiples of 16 are the fastest."
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        le=_MOST_TOKENS,
        description="The pool's size. Unset, a full batch at max_seq_len if that fits.",
    )
    free_gpu_memory_fraction: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="The most spare memory to take when max_tokens is unset.",
    )
    mamba_ssm_cache_dtype: Literal["float32", "bfloat16"] = Field(
        default="float32", description="The dtype of the recurrent states."
    )
    enable_block_reuse: bool = Field(
        default=False, description="Resume prompts from cached prefixes."
    )
    mamba_state_cache_interval: int = Field(
        default=_SNAPSHOT_INTERVAL,
        ge=1,
        description="Tokens between a prompt's snapshots: whole pages. Unset, 1024 rounded up.",
    )
    max_snapshot_bytes: int | None = Field(
        default=None,
        ge=1,
        lt=2**63,
        description="Memory for snapshots. Unset, two for each row of a batch.",
    )

    @model_validator(mode="before")
    @classmethod
    def _round_default_interval(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("mamba_state_cache_interval") is None:
            rows = given.get("tokens_per_block")
            if isinstance(rows, numbers.Integral) and int(rows) > 0:
                interval = _SNAPSHOT_INTERVAL + -_SNAPSHOT_INTERVAL % int(rows)
                return given | {"mamba_state_cache_interval": interval}
        return given

    @model_validator(mode="after")
    def _check_interval(self) -> "KvCacheConfig":
        if self.mamba_state_cache_interval % self.tokens_per_block:
            raise ValueError(
                f"mamba_state_cache_interval ({self.mamba_state_cache_interval}) "
                f"must be a multiple of tokens_per_block ({self.tokens_per_block})"
            )
        return self


class NGramDecodingConfig(_Settings):
    """Speculation that drafts what followed the same n-gram earlier in the request."""

    foreign = foreign_options.NGRAM

    decoding_type: Literal["NGram"] = Field(
        default="NGram", description="The only kind of drafter."
    )
    max_draft_len: int = Field(default=3, ge=1, le=7, description="Draft tokens a step.")
    max_matching_ngram_size: int = Field(
        default=2, ge=1, description="The longest suffix to look for."
    )


class CudaGraphConfig(_Settings):
    """Which generation steps are replayed from graphs."""

    foreign = foreign_options.CUDA_GRAPH

    batch_sizes: tuple[PositiveInt, ...] | None = Field(
        default=None,
        min_length=1,
        description="Unset, 1, 2, 4 and the multiples of 8 to max_batch_size.",
    )
    max_batch_size: int | None = Field(
        default=None, ge=1, description="Larger batches run eagerly. Unset, the LLM's."
    )


class LlmArgs(_Settings):
    """The keywords of `LLM`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    foreign = foreign_options.LLM

    device: torch.device = Field(
        default_factory=_default_device,
        validate_default=True,
        description="Unset, the current GPU, or with none the CPU.",
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description="'auto' is bfloat16 on a GPU and float32 on the CPU."
    )
    max_batch_size: int = Field(default=32, ge=1, description="The most requests that run at once.")
    max_num_tokens: int = Field(
        default=8192, ge=1, le=_MOST_TOKENS, description="A step's token budget."
    )
    max_seq_len: int = Field(
        default=32768, ge=2, le=_MOST_TOKENS, description="The most tokens in prompt plus output."
    )
    kv_cache_config: KvCacheConfig = Field(default=KvCacheConfig(), description="The caches.")
    cuda_graph_config: CudaGraphConfig | None = Field(
        default=CudaGraphConfig(), description="None runs every step eagerly. Ignored on the CPU."
    )
    speculative_config: NGramDecodingConfig | None = Field(default=None, description="None is off.")
    kda_projection_config: ProjectionConfig = Field(
        default=ProjectionConfig(), description="How the KDA layers run their input projections."
    )
    trust_remote_code: bool = Field(
        default=False, description="Allow the folder's tokenizer code to run."
    )

    @property
    def torch_dtype(self) -> torch.dtype:
        if self.dtype == "auto":
            return torch.bfloat16 if self.device.type == "cuda" else torch.float32
        return getattr(torch, self.dtype)

    @property
    def max_draft_len(self) -> int:
        return self.speculative_config.max_draft_len if self.speculative_config else 0

    @property
    def generation_lengths(self) -> list[int]:
        """The tokens that a generation row can have, most first: with drafts and without."""
        return sorted({1, 1 + self.max_draft_len}, reverse=True)

    @property
    def max_running(self) -> int:
        """The most requests that run at once: all must be able to generate in one step."""
        return min(self.max_batch_size, self.max_num_tokens // (1 + self.max_draft_len))

    @property
    def max_sampled_rows(self) -> int:
        """The most rows of logits that a step samples from."""
        return self.max_running * (1 + self.max_draft_len)

    @property
    def max_logit_rows(self) -> int:
        """The most rows of logits on the device at once. Returned ones come in slices of this."""
        return max(self.max_sampled_rows, min(_LOGIT_SLICE, self.max_num_tokens))

    @property
    def max_cached_len(self) -> int:
        """The most rows that a request can hold: its last step may write drafts past its end."""
        return self.max_seq_len + self.max_draft_len

    @field_validator("device", mode="before")
    @classmethod
    def _find_device(cls, name: Any) -> torch.device:
        name = _default_device() if name is None else name
        if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", str(name)):
            raise ValueError(f"must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")
        if str(name) == "cpu":
            return torch.device("cpu")
        index, count = str(name).partition(":")[2], torch.cuda.device_count()
        if int(index or 0) >= count:
            raise ValueError(f"{name} was asked for, but PyTorch sees {count} GPUs")
        return torch.device("cuda", int(index or torch.cuda.current_device()))

    @field_validator("dtype", mode="before")
    @classmethod
    def _name_dtype(cls, dtype: Any) -> Any:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype

    @model_validator(mode="after")
    def _check_budget(self) -> "LlmArgs":
        if self.max_running == 0:
            raise ValueError(
                f"max_num_tokens ({self.max_num_tokens}) must exceed "
                f"max_draft_len ({self.max_draft_len})"
            )
        return self
