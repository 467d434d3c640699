"""A request while it runs, and what is returned for it."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from trtllm_kimi.executor.logprobs import Logprob, score_tokens
from trtllm_kimi.executor.settings import SamplingParams
from trtllm_kimi.executor.stop_strings import StopStrings

FinishReason = Literal["stop", "length"]


@dataclass
class CompletionOutput:
    """What a request generated.

    Attributes:
        token_ids: The generated ids, without those that stopped them.
        finish_reason: "stop" for a stop or an end id, "length" for a limit.
        stop_reason: The id or the string that stopped the request, if any.
        generation_logits: float32 `[generated, vocab]` on the CPU; row i chose token i.
        text: The decoded ids, if the prompt was text or there were stop strings.
        index: Its place among the request's completions.
        logprobs: For each generated token, it and its likeliest rivals, by id.
        prompt_logprobs: The same for the token that follows each token of the prompt.
        cumulative_logprob: The sum of the generated tokens' `logprobs`.
    """

    token_ids: list[int]
    finish_reason: FinishReason
    stop_reason: int | str | None = None
    generation_logits: torch.Tensor | None = None
    text: str = ""
    index: int = 0
    logprobs: list[dict[int, Logprob]] | None = None
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return len(self.token_ids)


@dataclass
class RequestOutput:
    """The result of one prompt.

    Attributes:
        prompt_token_ids: The prompt's ids.
        outputs: One completion.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        context_logits: float32 `[prompt, vocab]` on the CPU.
        prompt: The prompt, if it was text.
        request_id: Counts the `LLM`'s requests, from 0.
        finished: Always true, since nothing is streamed.
    """

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    cached_tokens: int = 0
    context_logits: torch.Tensor | None = None
    prompt: str | None = None
    request_id: int = field(default=0, compare=False)
    finished: bool = True


class Request:
    """A prompt's tokens, its progress, and its place in the caches."""

    def __init__(
        self,
        prompt: Sequence[int] | np.ndarray,
        params: SamplingParams,
        max_seq_len: int,
        end_ids: Collection[int],
        stop_strings: StopStrings | None = None,
    ) -> None:
        self.params = params
        self.prompt_len = self.length = len(prompt)
        self.max_length = min(self.prompt_len + params.max_tokens, max_seq_len)
        self._tokens = np.empty(self.max_length, dtype=np.int32)
        self._tokens[: self.length] = prompt
        if params.end_id is not None:
            end_ids = [params.end_id] if params.end_id >= 0 else []
        stop_ids = (*(params.stop_token_ids or ()), *(() if params.ignore_eos else end_ids))
        self._stop_ids: dict[int, int | str] = {token: token for token in stop_ids}  # To reasons.
        if stop_strings is not None:
            self._stop_ids.update(stop_strings.special_ids())
        self._stop_strings = stop_strings
        self._stop_reason: int | str | None = None
        self.text: str | None = None  # Set by a stop string, which can cut a token's text in two.
        self._random = random.Random(params.seed)
        self._uniforms: list[float] = []
        self._context_logits: list[torch.Tensor] = []
        self._generation_logits: list[torch.Tensor] = []
        self._prompt_logprobs: list[dict[int, Logprob]] = []
        self._logprobs: list[dict[int, Logprob]] = []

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
        return self._stop_reason is not None or self.length == self.max_length

    def uniform(self, ahead: int) -> float:
        """Return the random number that picks the token `ahead` places after the next one.

        It depends on the seed and the position alone, so neither batching nor a rejected draft
        changes what is sampled.
        """
        position = self.length - self.prompt_len + ahead
        while len(self._uniforms) <= position:
            self._uniforms.append(self._random.random())
        return self._uniforms[position]

    def banned_ids(self, ahead: int) -> Collection[int]:
        """Return the ids that `min_tokens` forbids `ahead` places after the next token."""
        is_early = self.length - self.prompt_len + ahead < (self.params.min_tokens or 0)
        return self._stop_ids if is_early else ()

    def take_context_logits(self, logits: torch.Tensor) -> None:
        """Keep what is wanted of the logits of the prompt's tokens from `num_cached` on."""
        if self.params.return_context_logits:
            self._context_logits.append(_keep(logits))
        if (top := self.params.prompt_logprobs) is not None:
            following = self.tokens[self.num_cached + 1 :][: len(logits)]
            self._prompt_logprobs += score_tokens(logits, following.tolist(), top)

    def extend(self, tokens: Sequence[int], logits: torch.Tensor, first_row: int) -> None:
        """Append sampled `tokens` up to a stop. `logits` chose them from `first_row` on."""
        params, is_first = self.params, self.length == self.prompt_len
        if is_first and params.prompt_logprobs is not None:
            rows = logits[first_row:]
            self._prompt_logprobs += score_tokens(rows, tokens[:1], params.prompt_logprobs)
        if params.return_generation_logits:
            self._generation_logits.append(_keep(logits[first_row : first_row + len(tokens)]))
        if params.logprobs is not None:
            self._logprobs += score_tokens(logits[first_row:], tokens, params.logprobs)
        for token in tokens:
            self._append(token)
            if self.is_finished:
                break

    def result(self) -> RequestOutput:
        token_ids, logits = self.tokens[self.prompt_len :].tolist(), _join(self._generation_logits)
        completion = CompletionOutput(
            token_ids=token_ids,
            finish_reason="length" if self._stop_reason is None else "stop",
            stop_reason=self._stop_reason,
            generation_logits=None if logits is None else logits[: len(token_ids)],
            prompt_logprobs=self._prompt_logprobs or None,
        )
        if self.params.logprobs is not None:
            completion.logprobs = self._logprobs[: len(token_ids)]
            pairs = zip(completion.logprobs, token_ids, strict=True)
            completion.cumulative_logprob = sum(entry[token].logprob for entry, token in pairs)
        prompt = self.tokens[: self.prompt_len].tolist()
        return RequestOutput(prompt, [completion], self.num_reused, _join(self._context_logits))

    def _append(self, token: int) -> None:
        if token in self._stop_ids:
            self._stop_reason = self._stop_ids[token]
            return
        self._tokens[self.length] = token
        self.length += 1
        if self._stop_strings is not None:
            match = self._stop_strings.find(self.tokens[self.prompt_len :])
            if match and match.num_tokens >= (self.params.min_tokens or 0):
                self._stop_reason, self.text = match.stop, match.text
                self.length = self.prompt_len + match.num_tokens


def _keep(logits: torch.Tensor) -> torch.Tensor:
    """Copy logits out of a buffer that the next step overwrites."""
    return logits.to("cpu", torch.float32, copy=True)


def _join(parts: list[torch.Tensor]) -> torch.Tensor | None:
    return torch.cat(parts) if parts else None
