"""Tuning as data: ordered rules, each with its reason, and a way to try another choice."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trtllm_kimi.ops.runtime.scope import changed_scope, current_scope


@dataclass(frozen=True)
class Rule:
    """A choice, or a function of the facts that gives it; why; and the facts for which it holds."""

    choice: Any
    reason: str
    when: Callable[[Any], object] = lambda facts: True


class Table:
    """Rules, of which the first that holds decides. The last should have no condition."""

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules

    def choose(self, **facts: Any) -> Any:
        """Return the choice. Rules see the facts as attributes of their one argument."""
        known, overrides = SimpleNamespace(**facts), current_scope().overrides
        if self in overrides:
            choice = overrides[self]
        else:
            choice = next(rule.choice for rule in self.rules if rule.when(known))
        return choice(known) if callable(choice) else choice

    @contextlib.contextmanager
    def override(self, choice: Any) -> Iterator[None]:
        """Make this the choice inside the block, for this thread alone."""
        with changed_scope(overrides={**current_scope().overrides, self: choice}):
            yield
