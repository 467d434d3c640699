"""A request while it runs, and what is returned for it."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from trtllm_kimi.executor.settings import SamplingParams

FinishReason = Literal["stop", "length"]


@dataclass
class CompletionOutput:
    """What a request generated.

    Attributes:
        token_ids: The generated ids, without the one that stopped them.
        finish_reason: "stop" for a stop id or the end id, "length" for a limit.
        stop_reason: The id that stopped the request, if any.
        generation_logits: float32 `[generated, vocab]` on the CPU; row i chose token i.
        text: The decoded ids, if the prompt was text.
    """

    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: int | None = None
    generation_logits: torch.Tensor | None = None
    text: str = ""


@dataclass
class RequestOutput:
    """The result of one prompt.

    Attributes:
        prompt_token_ids: The prompt's ids.
        outputs: One completion.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        context_logits: float32 `[prompt, vocab]` on the CPU.
        prompt: The prompt, if it was text.
    """

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int = 0
    context_logits: torch.Tensor | None = None
    prompt: str | None = None


class Request:
    """A prompt's tokens, its progress, and its place in the caches."""

    def __init__(
        self,
        prompt: Sequence[int] | np.ndarray,
        params: SamplingParams,
        max_seq_len: int,
        end_ids: Collection[int],
    ) -> None:
        self.params = params
        self.prompt_len = self.length = len(prompt)
        self.max_length = min(self.prompt_len + params.max_tokens, max_seq_len)
        self._tokens = np.empty(self.max_length, dtype=np.int32)
        self._tokens[: self.length] = prompt
        self._stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else end_ids)}
        self._stop_id: int | None = None
        self._random = random.Random(params.seed)
        self._uniforms: list[float] = []
        self.context_logits: list[torch.Tensor] = []
        self.generation_logits: list[torch.Tensor] = []

        self.num_cached = 0  # Tokens that the caches have taken in.
        self.num_reused = 0  # Those of them that another request computed.
        self.num_accepted = 0  # Those of them that the last verify kept: the state pool lags.
        self.slot = -1
        self.pages = np.empty(0, dtype=np.int32)

    @property
    def tokens(self) -> np.ndarray:
        """The prompt and the output so far."""
        return self._tokens[: self.length]

    @property
    def is_context(self) -> bool:
        return self.num_cached < self.prompt_len

    @property
    def is_finished(self) -> bool:
        return self._stop_id is not None or self.length == self.max_length

    def uniform(self, ahead: int) -> float:
        """Return the random number that picks the token `ahead` places after the next one.

        It depends on the seed and the position alone, so neither batching nor a rejected draft
        changes what is sampled.
        """
        position = self.length - self.prompt_len + ahead
        while len(self._uniforms) <= position:
            self._uniforms.append(self._random.random())
        return self._uniforms[position]

    def extend(self, tokens: Sequence[int], logits: torch.Tensor, first_row: int) -> None:
        """Append sampled `tokens` up to a stop. `logits` chose them from `first_row` on."""
        before = self.length
        for token in tokens:
            if token in self._stop_ids:
                self._stop_id = token
            else:
                self._tokens[self.length] = token
                self.length += 1
            if self.is_finished:
                break
        if self.params.return_generation_logits:
            rows = logits[first_row : first_row + self.length - before]
            self.generation_logits.append(keep_logits(rows))

    def result(self) -> RequestOutput:
        completion = CompletionOutput(
            token_ids=self.tokens[self.prompt_len :].tolist(),
            finish_reason="length" if self._stop_id is None else "stop",
            stop_reason=self._stop_id,
            generation_logits=_join(self.generation_logits),
        )
        prompt = self.tokens[: self.prompt_len].tolist()
        return RequestOutput(prompt, [completion], self.num_reused, _join(self.context_logits))


def keep_logits(logits: torch.Tensor) -> torch.Tensor:
    """Copy logits out of a buffer that the next step overwrites."""
    return logits.to("cpu", torch.float32, copy=True)


def _join(parts: list[torch.Tensor]) -> torch.Tensor | None:
    return torch.cat(parts) if parts else None
