"""Counts of what the executor did."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class RunStats:
    """What one call of `generate` did.

    Attributes:
        steps: Steps by path, such as "mixed, eager" or "decode, graph".
        draft_tokens: Drafts verified.
        accepted_draft_tokens: Drafts that matched.
        cache_waits: Steps in which a request waited only for pages.
        evicted_snapshots: Cached prefixes dropped to make room.
    """

    steps: Counter[str] = field(default_factory=Counter)
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    cache_waits: int = 0
    evicted_snapshots: int = 0
