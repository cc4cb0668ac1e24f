"""Sums over time, in bounded memory.

Rows are single moments at first. When there are too many, neighbours are added up, the more the older they are. So the
total of any column stays exact, and that of the latest hour or day nearly so.
"""

from __future__ import annotations

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.records import Table

_SPAN = np.dtype([("start", "<f8"), ("end", "<f8"), ("first", "<i8"), ("last", "<i8")])  # Times, and steps.
_CELLS_PER_ROW = 32  # A timeline with more columns has fewer rows.
_LEAST_ROWS = 16


class Timeline(msgspec.Struct):
    """Rows in the order of time, and a column for each label. With `peaks` a cell is a maximum, and not a sum."""

    peaks: bool = False
    spans: Table = msgspec.field(default_factory=lambda: np.empty(0, _SPAN))
    labels: Table = msgspec.field(default_factory=lambda: np.empty(0, np.int64))
    cells: Table = msgspec.field(default_factory=lambda: np.empty((0, 0)))

    def add(self, times: Table, steps: Table, labels: Table, values: Table, most_rows: int) -> None:
        if not len(times):
            return
        moments, moment_of = np.unique(times, return_inverse=True)
        fresh = np.empty(len(moments), _SPAN)
        fresh["start"], fresh["end"], fresh["first"], fresh["last"] = moments, moments, 2**63 - 1, -(2**63)
        np.minimum.at(fresh["first"], moment_of, steps)
        np.maximum.at(fresh["last"], moment_of, steps)
        old_rows, old_labels, self.labels = len(self.spans), self.labels, np.union1d(self.labels, labels)
        most_rows = max(
            min(most_rows, most_rows * _CELLS_PER_ROW // len(self.labels)), min(most_rows, _LEAST_ROWS)
        )
        rows = self._group(columns.concatenate([self.spans, fresh]), most_rows)
        combine = np.maximum if self.peaks else np.add
        cells = np.zeros((len(self.spans), len(self.labels)))
        combine.at(cells, np.ix_(rows[:old_rows], np.searchsorted(self.labels, old_labels)), self.cells)
        combine.at(cells, (rows[old_rows:][moment_of], np.searchsorted(self.labels, labels)), values)
        self.cells = cells

    def since(self, time: float) -> Timeline:
        """A row stands for the time since the row before it, and counts with the part of that which is late enough."""
        ends = self.spans["end"]
        first = int(np.searchsorted(ends, time, "right"))
        cells = self.cells[first:].copy()
        if 0 < first < len(ends) and not self.peaks:
            cells[0] *= (ends[first] - time) / (ends[first] - ends[first - 1])
        return Timeline(self.peaks, self.spans[first:], self.labels, cells)

    def totals(self) -> dict[int, float]:
        """By label."""
        found = self.cells.max(axis=0, initial=0) if self.peaks else self.cells.sum(axis=0)
        return dict(zip(self.labels.tolist(), found.tolist(), strict=True))

    def _group(self, spans: Table, most_rows: int) -> Table:
        """Makes the rows out of these spans, and returns the row of each."""
        order = np.argsort(spans["start"], kind="stable")
        spans = spans.take(order)
        ends = np.maximum.accumulate(spans["end"])
        opens = np.append(True, spans["start"][1:] > ends[:-1])
        if np.count_nonzero(opens) > most_rows:
            # Equal steps in the logarithm of the age make each row's length a fixed share of its age.
            ages = np.log1p(ends[-1] - (spans["start"] + spans["end"]) / 2)[opens]
            bands = np.floor(ages * ((most_rows - 2) / ages.max()))
            bands[0] = -1  # The first step stays apart, since the account looks for the start-up in it.
            opens[opens] = np.append(True, bands[1:] != bands[:-1])
        starts = np.flatnonzero(opens)
        self.spans = spans.take(starts)
        for name, combine in (("end", np.maximum), ("first", np.minimum), ("last", np.maximum)):
            self.spans[name] = combine.reduceat(spans[name], starts)
        rows = np.empty(len(order), np.int64)
        rows[order] = np.cumsum(opens) - 1
        return rows
