"""Turning the arguments of `generate` into checked token ids and sampling parameters."""

import numbers
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.settings import SamplingParams
from trtllm_kimi.model.config import ModelConfig

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor


def list_prompts(inputs: Any) -> tuple[list[Any], bool]:
    """Return the prompts, and whether `inputs` was a single one."""
    is_empty_array = isinstance(inputs, np.ndarray | torch.Tensor) and inputs.shape == (0,)
    if is_empty_array or isinstance(inputs, str | range):  # Only an empty list is an empty batch.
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
    tokenizer: Any = get_tokenizer() if any(isinstance(p, str) for p in prompts) else None
    requests = []
    for index, (prompt, sampling) in enumerate(zip(prompts, params, strict=True)):
        try:
            token_ids = _encode(prompt, tokenizer) if isinstance(prompt, str) else prompt
            token_ids = _check_token_ids(token_ids, config.vocab_size, max_seq_len)
            _check_in_vocabulary("stop id", sampling.stop_token_ids or [0], config.vocab_size)
            requests.append(Request(token_ids, sampling, max_seq_len, config.eos_token_id))
            if check_fits is not None:
                check_fits(requests[-1])
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
    return requests


def _check_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be SamplingParams, got {type(params).__name__}")
    return params.model_validate(params)


def _encode(text: str, tokenizer: Any) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's stray bytes as surrogates.
        raise ValueError(f"it is not valid Unicode text at character {error.start}") from None
    return tokenizer.encode(text)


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
