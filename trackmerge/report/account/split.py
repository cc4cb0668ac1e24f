"""Splits the time of one attempt's steps."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from trackmerge.journal.totals import PAUSES, Totals
from trackmerge.model.keys import HOST
from trackmerge.model.records import Table

_COMPUTING = ("forward", "backward", "sync", "optimizer")
_SMOOTHING = 15  # So many sampled steps give the usual work of their neighbours.

_Columns = dict[str, Table]


class Split(NamedTuple):
    """Seconds, as means over the ranks. `sampled` of the `steps` had their waiting measured."""

    seconds: defaultdict[str, float]
    # By pause: how much longer it took on some rank, where no step shows that the others waited for it.
    unplaced: dict[str, float]
    phases: dict[str, float]  # Of the steps that count, which leaves out the replayed ones.
    steps: float
    sampled: float
    replayed_steps: float
    timed: bool  # Otherwise the length of a step is taken from the logs.
    span: tuple[int, int] | None  # The first and last step.
    replayed_from: float = math.inf  # The time at which the first replayed step began.
    unsent: float = 0.0  # What `replayed_steps` lacks because only some ranks have sent a step's times.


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
    seconds = defaultdict(float, {name: column[name].sum() for name in PAUSES})
    if not timed:
        column["steps"] = column["logged_steps"]
        column["step"] = _less(column["logged"], seconds["evaluation"] + seconds["checkpoint"])
    elif old:
        saving = min(seconds["checkpoint"], column["data"].sum())
        column["step"], column["data"] = _less(column["step"], saving), _less(column["data"], saving)
    stepped = np.flatnonzero(column["steps"] > 0)
    if not len(stepped):
        return Split(seconds, {}, {}, 0, 0, 0, timed, None)
    excess, unplaced = _Excess(column, stepped), {}
    if timed and from_start and len(stepped) > 1:
        lengths = column["step"][stepped] / column["steps"][stepped]
        beyond = max(float(lengths[0] - np.median(lengths)), 0.0) * column["steps"][stepped[0]]
        seconds["startup"] += excess.take(stepped[:1], beyond, of_data=gap_is_data and not totals.has_host)
    for pause in PAUSES:
        waits = np.maximum(column[f"longest_{pause}"] - column[pause], 0)
        for row in np.flatnonzero(waits > 0):
            near = stepped[max(int(np.searchsorted(stepped, row)) - 1, 0) :][:3]
            seconds[pause] += excess.take(near, waits[row], of_host=True)
        unplaced[pause] = max(column[f"longest_{pause}"].sum() - seconds[pause], 0.0)
    waiting = _waiting(column, sync_is_waiting=not (alone or totals.has_host))
    lost = np.zeros(len(spans))
    for first, last in again:
        overlap = np.minimum(lasts, last) + 1 - np.maximum(firsts, first)
        lost = np.maximum(lost, np.clip(overlap / (lasts + 1 - firsts), 0, 1))
    total = {name: float((values * (1 - lost)).sum()) for name, values in column.items()}
    data, host = min(total["data"], total["step"]), total[HOST]
    waited = float(np.clip((waiting * (1 - lost)).sum(), 0, max(total["step"] - data - host, 0)))
    if (
        not totals.has_host
    ):  # Waiting overlaps the phases. It lies in sync first of all, and then between the steps.
        host = total["other"] - min(max(waited - total["sync"], 0), total["other"])
    seconds.update(data=data, waiting=waited, compute=max(total["step"] - data - waited - host, 0))
    seconds["replayed"] = float((column["step"] * lost).sum())
    phases = {name: total[name] for name in ("step", "data", *_COMPUTING, "other")}
    if totals.has_host:
        phases |= _for_all_steps(column, total, (1 - lost) * excess.is_ordinary)
    span = int(firsts[stepped].min()), int(lasts[stepped].max())
    replayed = float((column["steps"] * lost).sum())
    began = float((spans["start"] - column["step"])[lost > 0].min(initial=math.inf))
    shares = np.minimum(column["steps"][stepped], 1)
    unsent = float(((shares.max() - shares) * lost[stepped]).sum())
    return Split(
        seconds, unplaced, phases, total["steps"], total["sampled"], replayed, timed, span, began, unsent
    )


class _Excess:
    """Takes time out of steps that were longer than usual, for a cause that lies outside them."""

    def __init__(self, column: _Columns, stepped: Table) -> None:
        self._column, steps = column, column["steps"]
        self.is_ordinary = np.ones(len(steps), bool)
        parts = {
            "rest": column["step"] - column["data"] - column[HOST],
            HOST: column[HOST],
            "data": column["data"],
        }
        self._usual = {
            name: float(np.median(times[stepped] / steps[stepped])) for name, times in parts.items()
        }
        self._left = {name: np.maximum(times - self._usual[name] * steps, 0) for name, times in parts.items()}

    def take(self, rows: Table, most: float, *, of_host: bool = False, of_data: bool = False) -> float:
        """Returns how many seconds it found."""
        column, found = self._column, 0.0
        for name in ("rest", *[HOST] * of_host, *["data"] * of_data):
            left = self._left[name][rows]
            taken = left * min((most - found) / left.sum(), 1) if left.any() else left
            found += float(taken.sum())
            self._left[name][rows] -= taken
            column["step"][rows] -= taken
            self.is_ordinary[rows] &= taken <= self._usual["rest"] * column["steps"][rows] / 10
            for overlapping in ("wait", "sampled_rest") if name == "rest" else (name,):
                column[overlapping][rows] = np.maximum(column[overlapping][rows] - taken, 0)
        return found


def _for_all_steps(column: _Columns, total: dict[str, float], weights: Table) -> dict[str, float]:
    """The phases of the steps that were split stand for those of the others."""
    weights = weights if (column["split"] * weights).any() else np.ones(len(weights))
    if not (count := float((column["split"] * weights).sum())):
        return {}
    found = {name: float((column[name] * weights).sum()) / count for name in (*_COMPUTING, "other")}
    # The host's share of `other` is measured in every step, so only the remainder is scaled.
    split_share = column["split"] / np.maximum(column["steps"], 1e-9)
    found["other"] = max(found["other"] - float((column[HOST] * split_share * weights).sum()) / count, 0.0)
    rest = max(total["step"] - total["data"], 0.0)
    scale = max(rest - total[HOST], 0.0) / (sum(found.values()) or 1)
    found = {name: seconds * scale for name, seconds in found.items()}
    return found | {"other": found["other"] + min(total[HOST], rest)}


def _less(values: Table, amount: float) -> Table:
    total = values.sum()
    return values * max(1 - amount / total, 0) if total else values


def _waiting(column: _Columns, *, sync_is_waiting: bool) -> Table:
    """In a step that was not sampled, it is what the usual work leaves over. So a rare long wait is not missed."""
    sampled = np.flatnonzero(column["sampled"] > 0)
    if not len(sampled):
        return column["sync"] * sync_is_waiting
    if column["sampled"].sum() < _SMOOTHING // 2:  # So few say nothing about the usual work.
        return column["wait"]
    work = (column["sampled_rest"] - column["wait"])[sampled] / column["sampled"][sampled]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(work, _SMOOTHING // 2, "reflect"), _SMOOTHING)
    # The slowest of each window is left out, since warm-up or a hiccup says nothing about other steps.
    usual = np.interp(np.arange(len(column["step"])), sampled, np.sort(windows)[:, :-1].mean(axis=1))
    rest = column["step"] - column["data"] - column[HOST] - column["sampled_rest"]
    estimate: Table = column["wait"] + rest - usual * (column["steps"] - column["sampled"])
    return estimate
