"""What a scheduler says about a step's recurrent state, and the checks on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtllm_kimi.mamba.cache import RecurrentStateCache


@dataclass(frozen=True)
class RecurrentRows:
    """Host data for each row of a step, contexts first.

    Attributes:
        slots: Each row's slot; the cache's `dummy_slot` for padding.
        source_slots: For each context, a snapshot to resume from in place of its slot, or -1.
        snapshots: For each context, (count of its tokens in this step, slot) for each state and
            window to save.
        num_accepted: For each generation, how many tokens of its previous verify step were kept.
            Giving this makes the step a verify step, even with one token a request.
    """

    slots: Sequence[int]
    source_slots: Sequence[int] | None = None
    snapshots: Sequence[Sequence[tuple[int, int]]] | None = None
    num_accepted: Sequence[int] | None = None

    def check(self, cache: RecurrentStateCache, seq_lens: Sequence[int], contexts: int) -> None:
        """Raise unless these rows fit the step and leave one another's slots alone."""
        for name, entries, count in (
            ("slots", self.slots, len(seq_lens)),
            ("source_slots", self.source_slots, contexts),
            ("snapshots", self.snapshots, contexts),
        ):
            if entries is not None and len(entries) != count:
                raise ValueError(f"{name} must have {count} entries, got {len(entries)}")
        written = list(self.slots)
        for length, snapshots in zip(seq_lens, self.snapshots or (), strict=False):
            if not all(0 <= position <= length for position, _ in snapshots):
                raise ValueError(f"snapshot positions must be in [0, {length}], got {snapshots}")
            written += [slot for _, slot in snapshots]
        cache.check_slots(written)
        for row, source in enumerate(() if self.source_slots is None else self.source_slots):
            if source not in (-1, self.slots[row]) and (
                source in written or not 0 <= source < cache.capacity
            ):
                raise ValueError(f"source slot {source} does not exist, or this step writes it")
        if contexts < len(seq_lens):
            self._check_generations(cache, len(seq_lens) - contexts, seq_lens[-1])

    def _check_generations(self, cache: RecurrentStateCache, rows: int, tokens: int) -> None:
        if self.num_accepted is None:
            if tokens != 1:
                raise ValueError(
                    f"generations of {tokens} tokens need num_accepted, to be verified"
                )
        elif tokens > cache.max_verify_tokens:
            raise ValueError(
                f"cannot verify {tokens} tokens a request: "
                f"the cache's max_verify_tokens is {cache.max_verify_tokens}"
            )
        else:
            cache.check_accepted(self.num_accepted, rows)
