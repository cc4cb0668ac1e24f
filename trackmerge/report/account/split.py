"""Splits the time of one attempt's steps."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from trackmerge.journal.totals import Totals
from trackmerge.model.records import Table

_IN_A_STEP = ("step", "data", "forward", "backward", "sync", "optimizer", "other")
_SMOOTHING = 15  # So many sampled steps give the usual work of their neighbours.


class Split(NamedTuple):
    """Seconds, as means over the ranks. `sampled` of the `steps` had their waiting measured."""

    seconds: defaultdict[str, float]
    phases: dict[str, float]  # Of the steps that count, which leaves out the replayed ones.
    steps: float
    sampled: float
    replayed_steps: float
    timed: bool  # Otherwise the length of a step is taken from the logs.
    span: tuple[int, int] | None  # The first and last step.


def split(
    totals: Totals,
    again: list[tuple[int, int]],
    *,
    alone: bool,
    gap_is_data: bool,
    old: bool,
    from_start: bool,
) -> Split:
    """`again` has the spans of later attempts. In an `old` journal a checkpoint lies within the data phase.

    `from_start` says that the totals begin with the attempt's first step.
    """
    spans, column = totals.step_table()
    firsts, lasts = spans["first"], spans["last"]
    timed = bool(column["steps"].any())
    seconds = defaultdict(float, {name: column[name].sum() for name in ("evaluation", "checkpoint")})
    if not timed:
        column["steps"] = column["logged_steps"]
        column["step"] = _less(column["logged"], seconds["evaluation"] + seconds["checkpoint"])
    elif old:
        saving = min(seconds["checkpoint"], column["data"].sum())
        column["step"], column["data"] = _less(column["step"], saving), _less(column["data"], saving)
    stepped = np.flatnonzero(column["steps"] > 0)
    if not len(stepped):
        return Split(seconds, {}, 0, 0, 0, timed, None)
    # What came between `instrument` and the first step has gone into that step.
    for name in ("other", "data") if gap_is_data else ("other",):
        if timed and from_start and len(stepped) > 1:
            usual = np.median(column[name][stepped] / column["steps"][stepped]) * column["steps"][stepped[0]]
            extra = max(column[name][stepped[0]] - usual, 0.0)
            column[name][stepped[0]] -= extra
            column["step"][stepped[0]] -= extra
            seconds["startup"] += extra
            for overlapping in ("wait", "sampled_rest") if name == "other" else ():
                column[overlapping][stepped[0]] = max(column[overlapping][stepped[0]] - extra, 0.0)
    waiting = _waiting(column, alone)
    lost = np.zeros(len(spans))
    for first, last in again:
        overlap = np.minimum(lasts, last) + 1 - np.maximum(firsts, first)
        lost = np.maximum(lost, np.clip(overlap / (lasts + 1 - firsts), 0, 1))
    total = {name: float((values * (1 - lost)).sum()) for name, values in column.items()}
    data = min(total["data"], total["step"])
    waited = float(np.clip((waiting * (1 - lost)).sum(), 0, total["step"] - data))
    # Waiting overlaps the phases. It lies in sync first of all, and then between the steps.
    other = total["other"] - min(max(waited - total["sync"], 0), total["other"])
    seconds.update(data=data, waiting=waited, compute=max(total["step"] - data - waited - other, 0))
    seconds["replayed"] = float((column["step"] * lost).sum())
    phases = {name: total[name] for name in _IN_A_STEP}
    span = int(firsts[stepped].min()), int(lasts[stepped].max())
    replayed = float((column["steps"] * lost).sum())
    return Split(seconds, phases, total["steps"], total["sampled"], replayed, timed, span)


def _less(values: Table, amount: float) -> Table:
    total = values.sum()
    return values * max(1 - amount / total, 0) if total else values


def _waiting(column: dict[str, Table], alone: bool) -> Table:
    """In a step that was not sampled, it is what the usual work leaves over. So a rare long wait is not missed."""
    sampled = np.flatnonzero(column["sampled"] > 0)
    if not len(sampled):
        return column["sync"] * (not alone)
    work = (column["sampled_rest"] - column["wait"])[sampled] / column["sampled"][sampled]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(work, _SMOOTHING // 2, "reflect"), _SMOOTHING)
    # The slowest of each window is left out, since warm-up or a hiccup says nothing about other steps.
    usual = np.interp(np.arange(len(column["step"])), sampled, np.sort(windows)[:, :-1].mean(axis=1))
    rest = column["step"] - column["data"] - column["sampled_rest"]
    estimate: Table = column["wait"] + rest - usual * (column["steps"] - column["sampled"])
    return estimate
