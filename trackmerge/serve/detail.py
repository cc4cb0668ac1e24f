"""Reads the part of one chart that a person has zoomed in on from the journal's records, in full detail."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trackmerge.journal import files, overview, recordlog
from trackmerge.journal.attempt import Attempt
from trackmerge.journal.grid import Grid
from trackmerge.journal.overview import Overview, Summariser
from trackmerge.journal.windows import WIDEST, Curve, Windows
from trackmerge.model import columns
from trackmerge.model.records import Key, Record, Table
from trackmerge.report import html, packing
from trackmerge.report.contents import RunContents

_CELLS, _NARROWEST = 400_000, 100
_SAMPLE_LAG = 60.0  # A sample stands for a moment that may lie so far from the time of its point.


class _Axis(NamedTuple):
    """The fields in which a window has its two ends, and a point its place."""

    first: str
    last: str

    def of(self, key: Key, points: Table) -> Table:
        if self.first == "first":
            return points["step"]
        return points["slot"] / 1000 if key.sampled else points["time"]


def detail(
    contents: RunContents, title: str, section: str, span: tuple[float, float], *, by_step: bool
) -> dict[str, Any] | None:
    """The chart's grids, with finer columns within the span. Where the journal is folded, they stay as they are."""
    named = [each for each in contents.inventory.metrics() if (each.title, each.section) == (title, section)]
    if not (shown := packing.curves_of(named[:1], contents.windows)):
        return None
    (metric, curve), started = shown[0], html.started(contents)
    axis = _Axis("first", "last") if by_step else _Axis("start", "end")
    low, high = span if by_step else (started + span[0], started + span[1])
    for grid in (*curve, *curve):  # A column is replaced whole or not at all.
        touched = grid.windows[_within(grid, axis, low, high)]
        low, high = touched[axis.first].min(initial=int(low) + 1), touched[axis.last].max(initial=int(high))
    width = min(max(_CELLS // len(curve.shares.members), _NARROWEST), WIDEST)
    fine, whole_from = (
        Windows.empty(width),
        np.array([_whole_from(curve, *each) for each in enumerate(contents.attempts)]),
    )
    replaced = [
        _within(grid, axis, low, high) & (grid.windows["start"] > whole_from[grid.windows["attempt"]])
        for grid in curve
    ]
    for number, attempt in enumerate(contents.attempts):
        own = curve.summary.windows[replaced[0] & (curve.summary.windows["attempt"] == number)]
        if len(own):
            records = _records(attempt, set(metric.keys), own["start"].min(), own["end"].max())
            summariser = Summariser(attempt.config(), Overview(), Windows.empty(width))
            bounds = metric.keys[0], axis, low, high, whole_from[number]
            list(summariser.add(_cropped(record, *bounds) for record in records if len(record.points.table)))
            summariser.release()
            assert summariser.windows is not None
            fine.add_windows(summariser.windows, number)
    for _, found in packing.curves_of([metric], fine):
        curve = Curve(*map(_spliced, curve, replaced, found))
    return packing.grids(curve, started, by_step=by_step)


def prepare(attempt: Attempt) -> None:
    """Reads ahead what the first zoom would have to."""
    for segment in recordlog.segments(attempt.folder):
        _time_span(segment.path, files.size(segment.path))


def _within(grid: Grid, axis: _Axis, low: float, high: float) -> Table:
    within: Table = (grid.windows[axis.last] >= low) & (grid.windows[axis.first] <= high)
    return within


def _whole_from(curve: Curve, number: int, attempt: Attempt) -> float:
    """The time after which no column of the attempt has folded values."""
    folded, windows = overview.load(attempt, overview.FOLDED, windows=False)[0], curve.shares.windows
    partly = (windows["attempt"] == number) & (windows["start"] <= folded.totals.last_time)
    return float(windows["end"][partly].max(initial=-math.inf))


@functools.lru_cache(16_384)
def _time_span(path: Path, size: int) -> tuple[float, float]:
    return recordlog.time_span(path)


def _records(attempt: Attempt, keys: set[Key], start: float, end: float) -> Iterator[Record]:
    """At least those with points between the two times."""
    yield from attempt.old_rows.records(0, attempt.report_damage, rows=False)
    lag = _SAMPLE_LAG * any(key.sampled for key in keys)
    for segment in recordlog.segments(attempt.folder):
        first, last = _time_span(segment.path, files.size(segment.path))
        if first <= end + lag and last >= start - lag:
            yield from recordlog.read(segment, 0, attempt.report_damage, only=keys)
    yield from attempt.remainder.records if attempt.remainder else ()


def _cropped(record: Record, key: Key, axis: _Axis, low: float, high: float, after: float) -> Record:
    points = record.points
    places, times = axis.of(key, points.table), _Axis("start", "end").of(key, points.table)
    kept = (places >= low) & (places <= high) & (times > after)
    return replace(record, points=points.take(np.flatnonzero(kept)), findings=[], code=[])


def _spliced(coarse: Grid, replaced: Table, fine: Grid) -> Grid:
    """It has the members of `coarse`."""
    _, ours, theirs = np.intersect1d(coarse.members, fine.members, return_indices=True)
    cells = {}
    for name, old in coarse.cells.items():
        new = np.full((len(fine.windows), len(coarse.members)), 0.0 if name == "nonfinite" else np.nan)
        new[:, ours] = fine.cells[name][:, theirs]
        cells[name] = np.concatenate([old[~replaced], new])
    return coarse._replace(
        windows=columns.concatenate([coarse.windows[~replaced], fine.windows]), cells=cells
    )
