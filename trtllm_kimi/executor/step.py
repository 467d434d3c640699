"""What the scheduler hands to the model runner."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Row:
    """One request's part of a step.

    Attributes:
        token_ids: A piece of the prompt, or the last sampled token and any drafts.
        num_cached: The request's tokens before these.
        slot: Its recurrent state.
        pages: Its latent pages; none for padding.
        source_slot: For a context, the snapshot to resume from in place of `slot`, or -1.
        snapshots: For a context, (count of `token_ids`, slot) for each state to save.
        num_accepted: For a generation, how many tokens of its previous verify were kept.
    """

    token_ids: np.ndarray
    num_cached: int
    slot: int
    pages: np.ndarray
    source_slot: int = -1
    snapshots: list[tuple[int, int]] = field(default_factory=list)
    num_accepted: int = 0


@dataclass
class Step:
    """Contexts, then generations that all have the same number of tokens."""

    contexts: list[Row]
    generations: list[Row]

    @property
    def rows(self) -> list[Row]:
        return self.contexts + self.generations

    @property
    def kind(self) -> str:
        if self.contexts:
            return "mixed" if self.generations else "context"
        return "verify" if len(self.generations[0].token_ids) > 1 else "decode"
