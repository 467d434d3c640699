"""Choosing tokens from logits."""

from collections.abc import Sequence

import torch

from trtllm_kimi.executor.request import Request

NO_TOKEN = -1
# The most logits that are drawn from at once, and the bytes that each then takes: its float64
# weight, and the values, indices and scratch of the sort.
MAX_DRAWN_LOGITS, BYTES_PER_DRAWN_LOGIT = 2**23, 72


def sample(logits: torch.Tensor, owners: Sequence[tuple[Request, int]]) -> list[int]:
    """Return a token for each row of `logits`. This is a step's one read from the device.

    A row with a NaN, or whose largest logit is infinite, gets `NO_TOKEN`.

    Args:
        logits: `[rows, vocab]`.
        owners: Each row's request, and how many drafts precede the row.
    """
    banned = [(row, i) for row, (r, ahead) in enumerate(owners) for i in r.banned_ids(ahead)]
    if not banned:
        return _choose(logits, owners).tolist()
    # In place and then undone: the logits may be returned, and a copy would add to the peak.
    places = tuple(torch.tensor(banned, device=logits.device).T)
    saved = logits[places]
    logits[places] = saved - torch.inf  # Not a plain fill, which would hide a NaN.
    tokens = _choose(logits, owners)
    logits[places] = saved
    return tokens.tolist()


def _choose(logits: torch.Tensor, owners: Sequence[tuple[Request, int]]) -> torch.Tensor:
    vocab = logits.shape[1]
    largest, tokens = logits.max(1)
    draws = [
        (row, p.temperature or 1.0, min(p.top_k or vocab, vocab), p.top_p or 1.0, r.uniform(ahead))
        for row, (r, ahead) in enumerate(owners)
        if not (p := r.params).is_greedy
    ]
    at_once = max(1, MAX_DRAWN_LOGITS // vocab)
    for start in range(0, len(draws), at_once):
        part = draws[start : start + at_once]
        rows, *settings = torch.tensor(part, dtype=torch.float64, device=logits.device).T
        rows = rows.long()
        tokens[rows] = draw(logits[rows], *(setting[:, None] for setting in settings))
    return tokens.masked_fill_(largest.mul_(0).isnan(), NO_TOKEN)  # 0 * inf is NaN too.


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
