"""The `LLM` class: prompts in, results out."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm import tqdm

from trtllm_kimi.executor import foreign_options
from trtllm_kimi.executor.engine import Engine
from trtllm_kimi.executor.memory import allocate_caches, size_caches
from trtllm_kimi.executor.prompts import (
    Prompt,
    list_params,
    list_prompts,
    make_requests,
    prompt_text,
    wants_text,
)
from trtllm_kimi.executor.request import Request, RequestOutput
from trtllm_kimi.executor.runner import ModelRunner
from trtllm_kimi.executor.settings import LlmArgs, SamplingParams
from trtllm_kimi.executor.stats import RunStats
from trtllm_kimi.executor.tokenizer import load_tokenizer
from trtllm_kimi.executor.warmup import warm_up
from trtllm_kimi.mamba import ProjectionConfig
from trtllm_kimi.model.checkpoint import Checkpoint
from trtllm_kimi.model.config import read_config
from trtllm_kimi.model.decoder import KimiForCausalLM


class LLM:
    """A Kimi K3 or Kimi Linear text model, served on one device.

    On a GPU, construction also builds every kernel and captures the graphs.

    Args:
        model: A Hugging Face folder with `config.json` and safetensors.
        **settings: The fields of `LlmArgs`: `device`, `dtype`, `max_batch_size`,
            `max_num_tokens`, `max_seq_len`, `kv_cache_config`, `cuda_graph_config`,
            `speculative_config`, `kda_projection_config` and `trust_remote_code`. TensorRT-LLM's
            other options pass if they ask for what happens anyway.

    Attributes:
        args: The settings, checked and with their defaults.
        warm_up_seconds: How long building the kernels and capturing the graphs took.

    Raises:
        ValueError: A setting or the checkpoint is bad or unsupported, or the model does not fit.
        FileNotFoundError: A file of the checkpoint is missing.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self.args = args = LlmArgs(**settings)
        self._model_dir = Path(os.path.expanduser(model))
        self._config = read_config(self._model_dir)
        self._lock = threading.Lock()
        self._request_ids = itertools.count()

        build = functools.partial(KimiForCausalLM, self._config)
        projection, meta = args.kda_projection_config, torch.device("meta")
        try:
            checkpoint = Checkpoint(self._model_dir, self._config)
        except FileNotFoundError:  # That it cannot fit is worth knowing before a download.
            size_caches(args, build(projection, meta, args.torch_dtype))
            raise
        sizes = size_caches(args, build(projection, meta, args.torch_dtype))
        # All projections read the same tensors. The others also compute as they load, and
        # arithmetic on the meta device costs seconds of imports.
        checkpoint.check(build(ProjectionConfig(), meta, args.torch_dtype).weight_loaders())

        with self._on_device():
            real_model = build(projection, args.device, args.torch_dtype)
            checkpoint.load(real_model.weight_loaders())
            real_model.finish_loading()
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
        use_tqdm: bool = False,
        **options: Any,
    ) -> Any:
        """Complete one prompt or many, batched continuously.

        Every prompt is checked before any runs. After an exception or Ctrl-C the `LLM` works as
        before, with an empty prefix cache. Calls from several threads take turns.

        Args:
            inputs: Text, token ids, or a dictionary with one of `prompt`, `prompt_token_ids` and
                `messages`; or a list of those.
            sampling_params: One for all the prompts, or one for each.
            use_tqdm: Count the finished requests on standard error.
            **options: TensorRT-LLM's other keywords, which must be None.

        Returns:
            A `RequestOutput` for one prompt, or a list of them in the order of `inputs`.

        Raises:
            ValueError: A prompt or its parameters are bad, or it can never fit the cache.
            FloatingPointError: The model gave logits that are not finite.
        """
        engine = self._engine
        foreign_options.keep_ours(options, (), foreign_options.GENERATE)
        prompts, is_single = list_prompts(inputs)
        requests = make_requests(
            prompts,
            list_params(sampling_params, len(prompts)),
            self._config,
            self.args.max_seq_len,
            lambda: self.tokenizer,
            engine.resources.check_fits,
        )
        progress = tqdm(total=len(requests), unit=" requests", disable=not use_tqdm)
        with progress, self._lock, self._on_device():
            engine.run(requests, progress.update)
        results = [self._result(*pair) for pair in zip(prompts, requests, strict=True)]
        return results[0] if is_single else results

    def generate_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Tell a script written for TensorRT-LLM where to turn."""
        raise NotImplementedError(
            "generate_async and streaming are not supported: pass the prompts to generate, "
            "or serve the model with vLLM or TensorRT-LLM"
        )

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
        # Pools made in a caller's inference mode could not be written outside it, and a caller's
        # autocast would give activations another dtype than the pools'.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            yield

    def _result(self, prompt: Any, request: Request) -> RequestOutput:
        result = request.result()
        result.prompt, result.request_id = prompt_text(prompt), next(self._request_ids)
        completion = result.outputs[0]
        if request.text is not None:
            completion.text = request.text
        elif wants_text(prompt, request.params):
            completion.text = self.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        return result
