"""Choosing tokens from logits."""

from collections.abc import Sequence

import torch

from trtllm_kimi.executor.request import Request


def sample(logits: torch.Tensor, owners: Sequence[tuple[Request, int]]) -> list[int]:
    """Return a token for each row of `logits`. This is a step's one read from the device.

    Args:
        logits: `[rows, vocab]`.
        owners: Each row's request, and how many drafts precede the row.
    """
    tokens = logits.argmax(1)
    draws = [
        (row, p.temperature or 1.0, p.top_k or logits.shape[1], p.top_p or 1.0, r.uniform(ahead))
        for row, (r, ahead) in enumerate(owners)
        if not (p := r.params).is_greedy
    ]
    if draws:
        rows, *settings = torch.tensor(draws, dtype=torch.float64).to(logits.device).T
        rows = rows.long()
        tokens[rows] = draw(logits[rows], *(setting[:, None] for setting in settings))
    return tokens.tolist()


def draw(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    uniform: torch.Tensor,
) -> torch.Tensor:
    """Invert each row's truncated distribution at `uniform`. The settings are `[rows, 1]`."""
    vocab = logits.shape[1]
    weights = ((logits.double() - logits.amax(1, keepdim=True)) / temperature).exp_()

    ordered = weights.sort(1, descending=True).values
    mass = ordered.cumsum(1)
    last = top_k.clamp(max=vocab).long() - 1
    last = torch.minimum(last, torch.searchsorted(mass, top_p * mass.gather(1, last)))

    # In vocabulary order, so that rounding which swaps two near ties does not change the draw.
    kept = weights.masked_fill_(weights < ordered.gather(1, last), 0).cumsum_(1)
    return torch.searchsorted(kept, uniform * kept[:, -1:], right=True).clamp_(max=vocab - 1)[:, 0]
