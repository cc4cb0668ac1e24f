"""The names that trackmerge writes. They are public: once released, they stay."""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from fnmatch import fnmatchcase

from trackmerge.model.records import PART_SHIFT, RANK_MASK, Key, Op, Row, Scope, Series, SeriesRow, Statistic

STEP_AXIS = "trackmerge/step"
SECONDS_AXIS = "trackmerge/seconds"
NEXT_STEP = "trackmerge/next_step"  # Only in a W&B run whose `_step` has got ahead of the user's steps.
STEP_RATE = "rate/steps_per_second"
BACKWARD_LOSS = "backward_loss"
DROPPED_VALUES = "health/dropped_values"
HEALTH = {
    "straggler": "health/straggler_rank",
    "stall": "health/stalled_rank",
    "lost": "health/lost_rank",
    "crash": "health/failed_rank",
    "divergence": "health/diverged_rank",
}
HOST = "other/host"  # As a phase: the share of `other` in which the host held the step up.
GAP = "other:"
ASIDE = "trackmerge/"
STEP_RATE_KEY = Key(STEP_RATE, Scope.DERIVED)
MFU_KEY = Key("rate/mfu_percent", Scope.DERIVED)
TOKEN_RATE_KEY = Key("rate/tokens_per_second", Scope.DERIVED, Op.SUM)
DROPPED_KEY = Key(DROPPED_VALUES, Scope.HEALTH)
_ENDINGS = "|".join(statistic.name.lower() for statistic in Statistic)
_OURS = re.compile(
    rf"(time|rate|health|trackmerge)/.*|{BACKWARD_LOSS}|.*/({_ENDINGS}|(rank|node)_[0-9]+(_gpu_[0-9]+)?)",
    re.S,
)


@functools.lru_cache(2**16)
def name_of(series: Series) -> str:
    """Such as `loss`, `ranks/loss/max` or `gpu/power_watts/rank_3`."""
    key, statistic = series.key, series.statistic
    if statistic == Statistic.MERGED:
        return ASIDE * series.key_aside + key.name
    ending = member_label(key, series.member) if statistic == Statistic.MEMBER else statistic.name.lower()
    return ASIDE * series.aside + prefix_of(series) + ending


def prefix_of(series: Series) -> str:
    """What comes before `rank_3` or `max`."""
    name = ASIDE * series.key_aside + series.key.name
    return f"{name}/" if series.key.sampled else f"ranks/{name}/"


def named(row: SeriesRow) -> Row:
    return Row(row.step, row.time, {name_of(series): value for series, value in row.values.items()})


def series_of(key: Key, statistic: Statistic, member: int, taken: Container[str]) -> Series:
    """The series, moved aside from the names that the user has `taken`."""
    key_aside = 0 if key.scope == Scope.USER or key.sampled else _moves(key.name, taken)
    series = Series(key.without_op(), statistic, member, key_aside)
    aside = 0 if statistic == Statistic.MERGED else _moves(name_of(series), taken)
    return Series(series.key, statistic, member, key_aside, aside) if aside else series


def could_be_ours(name: str) -> bool:
    """Whether a key of the user's could ever have the name of one of our series."""
    return _OURS.fullmatch(name) is not None


def has_curve(key: Key) -> bool:
    """Whether a tracker gets the key's merged value. Under `Op.SHARE` a framework writes that itself."""
    return not key.sampled and key.op != Op.SHARE


def has_summaries(key: Key, world_size: int) -> bool:
    """Whether a tracker gets series across the key's members, such as their maximum."""
    return key.sampled or (world_size > 1 and key.op != Op.SAME and not key.is_copy)


def is_chosen(key: Key, globs: tuple[str, ...]) -> bool:
    """Whether the setting `per_rank` asks for a series for each of the key's members."""
    return any(key.name == glob or fnmatchcase(key.name, glob) for glob in globs)


def member_label(key: Key, member: int) -> str:
    """`rank_3`, `node_0` or `rank_3_gpu_1`."""
    if key.scope == Scope.NODE_SAMPLE:
        return f"node_{member}"
    rank, part = member & RANK_MASK, member >> PART_SHIFT
    return f"rank_{rank}_gpu_{part - 1}" if part else f"rank_{rank}"


def own_axis(name: str) -> str:
    """For a key whose steps go back. W&B would take a dot in an axis for nesting."""
    return f"{STEP_AXIS}/{name.replace('.', '_')}"


def backward_loss(number: int) -> str:
    """The key for the nth loss of a step, from 1."""
    return BACKWARD_LOSS if number == 1 else f"{BACKWARD_LOSS}_{number}"


def rate(name: str) -> str:
    return f"rate/{name}_per_second"


def phase(name: str) -> str:
    return f"time/{name}_ms"


def gap_before(span: str) -> str:
    """In a survey, the name of the gap that lies before this span."""
    return f"{GAP}{span}"


def phase_key(name: str) -> Key:
    return Key(phase(name), Scope.DERIVED, subject=name)


def yielding(name: str, taken: Container[str]) -> str:
    """One of our names, moved aside if the user has taken it."""
    return ASIDE * _moves(name, taken) + name


def _moves(name: str, taken: Container[str]) -> int:
    count = 0
    while ASIDE * count + name in taken:
        count += 1
    return count
