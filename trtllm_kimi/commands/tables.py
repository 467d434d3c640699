"""Two-column listings for the terminal."""

from collections.abc import Collection, Mapping, Sequence

from trtllm_kimi.ops.runtime.tiers import Tier


def print_rows(title: str, rows: Sequence[tuple[str, str]]) -> None:
    width = max((len(label) for label, _ in rows), default=0)
    print(
        f"\n{title}", *(f"  {label:{width}}  {text}" for label, text in rows), sep="\n", flush=True
    )


def tier_rows(tiers: Mapping[str, Collection[str]]) -> list[tuple[str, str]]:
    """Name the tiers that each op took, fastest first."""
    return [
        (op, ", ".join(tier.value for tier in Tier if tier in tiers[op])) for op in sorted(tiers)
    ]
