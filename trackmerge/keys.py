"""The names that trackmerge writes. They are public: once released, they stay."""

from __future__ import annotations

from collections.abc import Container

from trackmerge.records import PART_SHIFT, RANK_MASK, Key, Scope

STEP_AXIS = "trackmerge/step"
SECONDS_AXIS = "trackmerge/seconds"
STEP_RATE = "rate/steps_per_second"
DROPPED_VALUES = "health/dropped_values"
HEALTH = {"straggler": "health/straggler_rank", "stall": "health/stalled_rank", "lost": "health/lost_rank"}
ASIDE = "trackmerge/"


def series_prefix(key: Key) -> str:
    """What comes before `rank_3` or `max` in the names of a key's series."""
    return f"{key.name}/" if key.sampled else f"ranks/{key.name}/"


def member_label(key: Key, member: int) -> str:
    """`rank_3`, `node_0` or `rank_3_gpu_1`."""
    if key.scope == Scope.NODE_SAMPLE:
        return f"node_{member}"
    rank, part = member & RANK_MASK, member >> PART_SHIFT
    return f"rank_{rank}_gpu_{part - 1}" if part else f"rank_{rank}"


def rate(name: str) -> str:
    return f"rate/{name}_per_second"


def phase(name: str) -> str:
    return f"time/{name}_ms"


def yielding(name: str, taken: Container[str]) -> str:
    """One of our names, moved aside if the user has taken it."""
    while name in taken:
        name = ASIDE + name
    return name
