"""Checking what was served: logits against a plain run, tokens, and the caches afterwards."""

import torch

from trtllm_kimi.executor.llm import LLM
from trtllm_kimi.executor.request import Request, RequestOutput
from trtllm_kimi.executor.resources import ResourceManager
from trtllm_kimi.executor.sampler import sample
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
    logits, tokens = _logits(result), result.prompt_token_ids + result.outputs[0].token_ids[:-1]
    solo = llm.generate(tokens, SamplingParams(max_tokens=1, return_context_logits=True))
    return row_errors(logits, solo.context_logits[len(result.prompt_token_ids) - 1 :])


def count_wrong_choices(result: RequestOutput, params: SamplingParams) -> int:
    """Count the tokens that greedy or seeded `params` do not choose from `result`'s own logits.

    `solo_errors` follows whatever tokens came out, so it cannot see a draft wrongly accepted.
    """
    logits, request = _logits(result), Request([0], params, 2, ())
    chosen = sample(logits, [(request, position) for position in range(len(logits))])
    pairs = zip(logits, chosen, result.outputs[0].token_ids, strict=True)
    return sum(bool(row[expected] != row[got]) for row, expected, got in pairs)  # Ties pass.


def count_leaks(resources: ResourceManager) -> int:
    """Count an idle engine's slots and pages that are neither free nor a cached prefix's alone."""
    prefixes, pages = resources.prefix_cache.prefixes.values(), resources.pages
    cached_pages = {page for prefix in prefixes for page in prefix.pages.tolist()}
    return (
        abs(resources.slots.capacity - resources.slots.num_free - len(prefixes))
        + abs(pages.cache.capacity - pages.cache.num_free - len(cached_pages))
        + len(pages.request_counts.nonzero()[0])
    )


def _logits(result: RequestOutput) -> torch.Tensor:
    completion = result.outputs[0]
    if completion.generation_logits is None or not completion.token_ids:
        raise ValueError("the result to check must have generation logits")
    return completion.generation_logits
