"""The `LLM` class: prompts in, results out."""

import contextlib
import functools
import numbers
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtllm_kimi.executor.engine import Engine
from trtllm_kimi.executor.memory import allocate_caches, size_caches
from trtllm_kimi.executor.request import Request, RequestOutput
from trtllm_kimi.executor.runner import ModelRunner
from trtllm_kimi.executor.settings import LlmArgs, SamplingParams
from trtllm_kimi.executor.stats import RunStats
from trtllm_kimi.executor.tokenizer import load_tokenizer
from trtllm_kimi.executor.warmup import warm_up
from trtllm_kimi.model.checkpoint import Checkpoint
from trtllm_kimi.model.config import read_config
from trtllm_kimi.model.decoder import KimiForCausalLM

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor


class LLM:
    """A Kimi K3 or Kimi Linear text model, served on one device.

    On a GPU, construction also builds every kernel and captures the graphs.

    Args:
        model: A Hugging Face folder with `config.json` and safetensors.
        **settings: The fields of `LlmArgs`: `device`, `dtype`, `max_batch_size`,
            `max_num_tokens`, `max_seq_len`, `kv_cache_config`, `cuda_graph_config`,
            `speculative_config`, `kda_projection_config` and `trust_remote_code`.

    Attributes:
        args: The settings, checked and with their defaults.
        warm_up_seconds: How long building the kernels and capturing the graphs took.

    Raises:
        ValueError: A setting or the checkpoint is bad or unsupported, or the model does not fit.
        FileNotFoundError: A file of the checkpoint is missing.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.args = args = LlmArgs(**settings)
        self._model_dir = Path(model).expanduser()
        self._config = read_config(self._model_dir)
        self._lock = threading.Lock()

        build = functools.partial(KimiForCausalLM, self._config, args.kda_projection_config)
        meta_model = build(torch.device("meta"), args.torch_dtype)
        sizes = size_caches(args, meta_model)
        checkpoint = Checkpoint(self._model_dir)
        checkpoint.check_names(meta_model.weight_loaders())

        with self._on_device():
            real_model = build(args.device, args.torch_dtype)
            checkpoint.load(real_model.weight_loaders())
            runner = ModelRunner(args, real_model, *allocate_caches(args, self._config, sizes))
            self.warm_up_seconds = warm_up(args, runner) if args.device.type == "cuda" else 0.0
        self._engine_or_none: Engine | None = Engine(args, runner)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The folder's tokenizer, loaded on first use."""
        return load_tokenizer(self._model_dir, self.args.trust_remote_code)

    @property
    def stats(self) -> RunStats:
        """What the latest call of `generate` did."""
        return self._engine.stats

    def generate(
        self,
        inputs: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> Any:
        """Complete one prompt or many, batched continuously.

        Every prompt is checked before any runs. After an exception or Ctrl-C the `LLM` works as
        before, with an empty prefix cache. Calls from several threads take turns.

        Args:
            inputs: Text or token ids, or a list of those.
            sampling_params: One for all the prompts, or one for each.

        Returns:
            A `RequestOutput` for one prompt, or a list of them in the order of `inputs`.
        """
        prompts, is_single = _list_prompts(inputs)
        params = _list_params(sampling_params, len(prompts))
        requests = []
        for index, (prompt, prompt_params) in enumerate(zip(prompts, params, strict=True)):
            token_ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            try:
                requests.append(self._make_request(token_ids, prompt_params))
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}") from None

        with self._lock, self._on_device():
            self._engine.run(requests)
        results = [self._result(*pair) for pair in zip(prompts, requests, strict=True)]
        return results[0] if is_single else results

    def shutdown(self) -> None:
        """Let go of the weights, the caches and the graphs."""
        self._engine_or_none = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def _engine(self) -> Engine:
        if self._engine_or_none is None:
            raise RuntimeError("this LLM has been shut down")
        return self._engine_or_none

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        device = self.args.device
        # Pools made in a caller's inference mode could not be written outside it.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            yield

    def _make_request(self, prompt: Any, params: SamplingParams) -> Request:
        token_ids = _check_token_ids(prompt, self._config.vocab_size)
        if len(token_ids) >= self.args.max_seq_len:
            raise ValueError(
                f"its {len(token_ids)} tokens leave no room for output "
                f"within max_seq_len ({self.args.max_seq_len})"
            )
        if (largest := max(params.stop_token_ids or [0])) >= self._config.vocab_size:
            raise ValueError(
                f"stop id {largest} is outside the vocabulary of {self._config.vocab_size}"
            )
        request = Request(token_ids, params, self.args.max_seq_len, self._config.eos_token_id)
        self._engine.resources.check_fits(request)
        return request

    def _result(self, prompt: Any, request: Request) -> RequestOutput:
        result = request.result()
        if isinstance(prompt, str):
            result.prompt, completion = prompt, result.outputs[0]
            completion.text = self.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        return result


def _list_prompts(inputs: Any) -> tuple[list[Any], bool]:
    """Return the prompts, and whether `inputs` was a single one."""
    inputs = _as_list(inputs)
    if isinstance(inputs, str):
        return [inputs], True
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be text, token ids or a list of those, got {inputs!r}")
    is_single = len(inputs) > 0 and isinstance(inputs[0], numbers.Number)
    return ([inputs] if is_single else list(inputs)), is_single


def _list_params(params: Any, count: int) -> list[SamplingParams]:
    if not isinstance(params, list | tuple):
        params = [SamplingParams() if params is None else params] * count
    if len(params) != count:
        raise ValueError(f"got {len(params)} sampling_params for {count} prompts")
    for item in params:
        if not isinstance(item, SamplingParams):
            raise TypeError(f"sampling_params must be SamplingParams, got {type(item).__name__}")
    return list(params)


def _check_token_ids(prompt: Any, vocab_size: int) -> Sequence[int]:
    token_ids = _as_list(prompt)
    if not isinstance(token_ids, list | tuple):
        raise ValueError(f"it must be text or a list of token ids, got {type(prompt).__name__}")
    if not token_ids:
        raise ValueError("it is empty")
    for kind in set(map(type, token_ids)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            raise ValueError(f"token ids must be integers, got a {kind.__name__}")
    for token in (min(token_ids), max(token_ids)):
        if not 0 <= token < vocab_size:
            raise ValueError(f"token id {token} is outside the vocabulary of {vocab_size}")
    return token_ids


def _as_list(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
