"""Checking a served request against a plain run of the same tokens."""

import torch

from trtllm_kimi.executor.llm import LLM
from trtllm_kimi.executor.request import RequestOutput
from trtllm_kimi.executor.settings import SamplingParams

# What rounding to bf16 and an FP8 cache may do to a row of logits. A lost state gives about 1.
FP8_ROW_LIMIT = 0.13


def row_errors(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return each row's relative L2 error. A row that is not finite gets infinity."""
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def solo_errors(llm: LLM, result: RequestOutput) -> torch.Tensor:
    """Return the error of each row of `result`'s generation logits.

    `llm` runs the prompt and the output alone, as one context. That takes none of the batching,
    decoding, speculation or prefix reuse that made `result`, and a near tie cannot derail it.
    """
    completion = result.outputs[0]
    if completion.generation_logits is None or not completion.token_ids:
        raise ValueError("the result to check must have generation logits")
    tokens = result.prompt_token_ids + completion.token_ids[:-1]
    solo = llm.generate(tokens, SamplingParams(max_tokens=1, return_context_logits=True))
    expected = solo.context_logits[len(result.prompt_token_ids) - 1 :]
    return row_errors(completion.generation_logits, expected)
