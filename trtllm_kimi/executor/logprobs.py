"""Log-probabilities of chosen tokens and of their likeliest rivals."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

_ROWS_AT_ONCE = 64  # A step's rows in float32 would take gigabytes.


@dataclass(frozen=True)
class Logprob:
    """A token's natural log-probability, before temperature, and its rank, counted from 1."""

    logprob: float
    rank: int


def score_tokens(logits: torch.Tensor, tokens: Sequence[int], top: int) -> list[dict[int, Logprob]]:
    """Return, for each of `tokens`, itself and the `top` likeliest of its row of `logits`.

    This runs on the CPU, so that the device's memory stays within warm-up's peak.
    """
    scores = []
    for start in range(0, len(tokens), _ROWS_AT_ONCE):
        chosen = tokens[start : start + _ROWS_AT_ONCE]
        rows = logits[start : start + len(chosen)].cpu().float().log_softmax(1)
        for token, row in zip(chosen, rows, strict=True):
            values, ids = row.topk(min(top, len(row)))
            ranked = enumerate(zip(ids.tolist(), values.tolist(), strict=True), 1)
            entry = {rival: Logprob(value, rank) for rank, (rival, value) in ranked}
            if token not in entry:  # It may tie with the last of those, but ranks after it.
                rank = max(len(entry), int((row > row[token]).sum())) + 1
                entry[token] = Logprob(row[token].item(), rank)
            scores.append(entry)
    return scores
