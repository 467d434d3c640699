"""Turning the arguments of `generate` into checked token ids and sampling parameters."""

import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trtllm_kimi.executor import foreign_options
from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.settings import SamplingParams
from trtllm_kimi.executor.stop_strings import StopStrings
from trtllm_kimi.executor.tokenizer import encode_chat, encode_text
from trtllm_kimi.model.config import ModelConfig

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor | Mapping[str, Any]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")


class PromptError(ValueError):
    """A refusal of one prompt. A caller that knows where it came from can name it better."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.reason}"


def list_prompts(inputs: Any) -> tuple[list[Any], bool]:
    """Return the prompts, and whether `inputs` was a single one."""
    is_empty_array = isinstance(inputs, np.ndarray | torch.Tensor) and inputs.shape == (0,)
    if is_empty_array or isinstance(
        inputs, str | range | Mapping
    ):  # Only an empty list is an empty batch.
        return [inputs], True
    inputs = _as_list(inputs)
    if not isinstance(inputs, list | tuple):
        raise TypeError(
            f"inputs must be text, token ids or a list of those, got {reprlib.repr(inputs)}"
        )
    is_single = len(inputs) > 0 and isinstance(inputs[0], numbers.Number)
    return ([inputs] if is_single else list(inputs)), is_single


def list_params(params: Any, count: int) -> list[SamplingParams]:
    """Return one `SamplingParams` for each of `count` prompts."""
    if not isinstance(params, list | tuple):
        return [_check_params(SamplingParams() if params is None else params)] * count
    if len(params) != count:
        raise ValueError(f"got {len(params)} sampling_params for {count} prompts")
    return [_check_params(item) for item in params]


def make_requests(
    prompts: Sequence[Any],
    params: Sequence[SamplingParams],
    config: ModelConfig,
    max_seq_len: int,
    get_tokenizer: Callable[[], Any],
    check_fits: Callable[[Request], None] | None = None,
) -> list[Request]:
    """Return a request for each prompt, or raise for the first bad one. This needs no weights."""
    tokenizer: Any = get_tokenizer() if any(map(wants_text, prompts, params)) else None
    requests = []
    for index, (prompt, sampling) in enumerate(zip(prompts, params, strict=True)):
        try:
            token_ids = _check_token_ids(_encode(prompt, tokenizer), config.vocab_size, max_seq_len)
            _check_in_vocabulary("stop id", sampling.stop_token_ids or [0], config.vocab_size)
            _check_in_vocabulary("end id", [max(sampling.end_id or 0, 0)], config.vocab_size)
            stops = StopStrings(sampling.stop, tokenizer) if sampling.stop else None
            requests.append(Request(token_ids, sampling, max_seq_len, config.end_ids, stops))
            if len(requests[-1].banned_ids(0)) == config.vocab_size:
                raise ValueError(
                    f"min_tokens ({sampling.min_tokens}) leaves no token to choose: "
                    f"all {config.vocab_size} of the vocabulary are stop or end ids"
                )
            if check_fits is not None:
                check_fits(requests[-1])
        except ValueError as error:
            raise PromptError(index, str(error)) from None
    return requests


def prompt_text(prompt: Any) -> str | None:
    """Return the text of a prompt that is text."""
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def wants_text(prompt: Any, params: SamplingParams) -> bool:
    """Tell whether the request deals in text, and so needs the tokenizer."""
    is_chat = isinstance(prompt, Mapping) and prompt.get("messages") is not None
    return is_chat or prompt_text(prompt) is not None or bool(params.stop)


def _check_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be SamplingParams, got {type(params).__name__}")
    return params.model_validate(params)


def _encode(prompt: Any, tokenizer: Any) -> Any:
    if isinstance(prompt, Mapping):
        fields = foreign_options.keep_ours(prompt, _PROMPT_KEYS, foreign_options.PROMPT)
        keys = [key for key, value in fields.items() if value is not None]
        if len(keys) != 1:
            raise ValueError(f"it must have just one of {', '.join(_PROMPT_KEYS)}; it has {keys}")
        prompt = fields[keys[0]]
        if keys == ["messages"]:
            return encode_chat(tokenizer, prompt)
        if keys == ["prompt_token_ids"] and isinstance(prompt, str):
            raise ValueError(f"prompt_token_ids must be a list, got {reprlib.repr(prompt)}")
    return encode_text(tokenizer, prompt) if isinstance(prompt, str) else prompt


def _check_token_ids(prompt: Any, vocab_size: int, max_seq_len: int) -> Sequence[int]:
    token_ids = _as_list(prompt)
    if not isinstance(token_ids, list | tuple | range):
        raise ValueError(f"it must be text or a list of token ids, got {type(prompt).__name__}")
    if not token_ids:
        raise ValueError("it is empty")
    if len(token_ids) >= max_seq_len:
        raise ValueError(
            f"its {len(token_ids)} tokens leave no room for output "
            f"within max_seq_len ({max_seq_len})"
        )
    for kind in set(map(type, token_ids)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            raise ValueError(f"token ids must be integers, got a {kind.__name__}")
    _check_in_vocabulary("token id", token_ids, vocab_size)
    return token_ids


def _check_in_vocabulary(noun: str, ids: Sequence[int], vocab_size: int) -> None:
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise ValueError(f"{noun} {token} is outside the vocabulary of {vocab_size}")


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
