"""Numbers and lists, as they stand in messages."""

from __future__ import annotations

from collections.abc import Sequence

_LISTED = 8


def list_ranks(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _LISTED} more" if len(numbers) > _LISTED else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}" if numbers else ""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 100 else f"{minutes // 60:,} h {minutes % 60} min"
