"""Every member's values as CSV: at full resolution, and as windows where the journal has folded them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import TextIO

import numpy as np

from trackmerge.journal import overview
from trackmerge.journal.attempt import Attempt
from trackmerge.journal.grid import Grid
from trackmerge.journal.revisions import Revisions
from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, RANK_MASK, Key, Points, Scope
from trackmerge.model.redaction import printable

COLUMNS = ("attempt", "key", "step", "visit", "time", "rank", "node", "gpu", "value", "weight")
# Only the CSV of a journal with folded values has these. They are empty in the lines of whole values.
WINDOW_COLUMNS = ("folded", "min", "max", "nonfinite", "last_step", "last_time")


class Export:
    """Run `survey` and then `write`. Each reads the journal once, and yields the share that is done."""

    def __init__(self, attempts: list[Attempt], wanted: Callable[[str], bool], ranks: frozenset[int]) -> None:
        self.written = 0  # Whole values.
        self.folded = 0  # Values that are in the windows which were written.
        self.missing = 0  # Values of which the journal has neither.
        self.overtaken = False  # A running job has folded records while they were being read.
        self._attempts, self._wanted, self._ranks = attempts, wanted, ranks
        self._ends = [0] * len(attempts)
        self._corrections = [Revisions() for _ in attempts]
        self._has_windows = False
        self._user_names: set[str] = set()
        self._fields: dict[Key, str | None] = {}
        self._escaped: Callable[[str], str] = printable
        self._nodes: dict[int, int] = {}  # By rank, in the attempt that is being written.

    def survey(self) -> Iterator[float]:
        """Finds the points that were corrected later, and the names that the user has taken."""
        for number, attempt in enumerate(self._attempts):
            folded, progress = overview.load(attempt, overview.FOLDED, windows=False)[0], attempt.progress()
            self._user_names |= folded.names
            for record in attempt.records(folded.position):
                self._ends[number] = record.end
                self._user_names.update(record.names)
                self._corrections[number].note(record.points)
                yield (number + progress(record.end)) / len(self._attempts)
            self._has_windows |= bool(overview.folded_position(attempt))

    def write(self, file: TextIO) -> Iterator[float]:
        self._escaped = _escaper(file)
        file.write(",".join((*COLUMNS, *WINDOW_COLUMNS) if self._has_windows else COLUMNS) + "\n")
        for number, attempt in enumerate(self._attempts):
            self._nodes = {status.rank: status.node for status in attempt.status().ranks if status.host}
            folded, eras = overview.load(attempt, overview.FOLDED, windows=self._has_windows)
            for era in eras:
                windows = era.unpack()
                self.missing += windows.left_out
                for key, curve in windows.curves().items():
                    file.writelines(self._window_lines(attempt, key, curve.shares))
            revisions, progress = self._corrections[number], attempt.progress()
            revisions.replaced, expected = folded.revisions.replaced, None
            for record in attempt.records(folded.position):
                if record.end > self._ends[number]:  # The job has written more since the survey.
                    break
                if record.sent is None and expected not in (None, record.points_before):
                    self.overtaken |= attempt.running()
                expected = record.points_before + record.points.curve_points
                for points in revisions.resolve([record]):
                    file.writelines(self._lines(attempt, points))
                yield (number + progress(record.end)) / len(self._attempts)

    def _lines(self, attempt: Attempt, points: Points) -> Iterator[str]:
        bounds, name = points.bounds(), attempt.folder.name
        end = "," * len(WINDOW_COLUMNS) * self._has_windows + "\n"
        columns = points.table[["key", "visit", "slot", "step", "time"]].tolist()
        for index, (number, visit, slot, step, time) in enumerate(columns):
            key = points.keys[number]
            if (field := self._field(key)) is None:
                continue
            place = f",,{slot / 1000:.3f}" if key.sampled else f"{step},{visit},{time:.6f}"
            for member, value, weight in self._shares(points, index, bounds):
                if (who := self._who(key, member)) is not None:
                    self.written += 1
                    yield f"{name},{field},{place},{who},{value!r},{weight}{end}"

    def _window_lines(self, attempt: Attempt, key: Key, grid: Grid) -> Iterator[str]:
        """A window's `value` is the mean of its finite values, and it stands at its first step."""
        if (field := self._field(key)) is None:
            return
        cells = grid.cells
        with np.errstate(invalid="ignore"):
            means = np.clip(cells["sum"] / cells["count"], cells["low"], cells["high"])
        columns = (
            cells["count"] + cells["nonfinite"],
            means,
            cells["low"],
            cells["high"],
            cells["nonfinite"],
        )
        spans = grid.windows[["lap", "first", "last", "start", "end"]].tolist()
        for (lap, first, last, start, end), row in zip(
            spans, np.stack(columns, axis=2).tolist(), strict=True
        ):
            place = f",,{start:.3f}" if key.sampled else f"{first},{lap},{start:.6f}"
            until = f",{end:.3f}" if key.sampled else f"{last},{end:.6f}"
            for member, (count, mean, low, high, odd) in zip(grid.members.tolist(), row, strict=True):
                if count and (who := self._who(key, member)) is not None:
                    self.folded += int(count)
                    window = f"{count:.0f},{low!r},{high!r},{odd:.0f},{until}"
                    yield f"{attempt.folder.name},{field},{place},{who},{mean!r},,{window}\n"

    def _shares(self, points: Points, index: int, bounds: list[int]) -> list[tuple[int, float, object]]:
        if len(points.shares):
            return list(points.shares[bounds[index] : bounds[index + 1]].tolist())
        point = points.table[index]
        if point["count"] == 1 and not np.isnan(point["min"]):
            return [(int(point["min_member"]), float(point["value"]), "")]
        self.missing += int(point["count"])
        return []

    def _who(self, key: Key, member: int) -> str | None:
        if key.scope == Scope.NODE_SAMPLE:
            chosen = not self._ranks or any(self._nodes.get(rank) == member for rank in self._ranks)
            return f",{member}," if chosen else None
        rank, part = member & RANK_MASK, member >> PART_SHIFT
        if self._ranks and rank not in self._ranks:
            return None
        return f"{rank},{self._nodes.get(rank, '')},{part - 1 if part else ''}"

    def _field(self, key: Key) -> str | None:
        if key not in self._fields:
            name = key.name if key.scope == Scope.USER else keys.yielding(key.name, self._user_names)
            self._fields[key] = _quoted(self._escaped(name)) if self._wanted(name) else None
        return self._fields[key]


def _escaper(file: TextIO) -> Callable[[str], str]:
    """A file gets the exact names. A pipe may end at a terminal, as with `| head`, so it gets no control codes."""
    if file.isatty():
        return printable
    unsafe = r"\x00" if file.seekable() else r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
    return lambda name: re.sub(unsafe, lambda match: printable(match[0]), name)


def _quoted(name: str) -> str:
    # A spreadsheet would run such a name as a formula. A leading quote is doubled, so that names stay distinct.
    if name.startswith(("'", "\t", "\r")) or name.lstrip().startswith(("=", "+", "-", "@")):
        name = "'" + name
    buffer = io.StringIO()
    csv.writer(buffer).writerow([name])
    return buffer.getvalue().removesuffix("\r\n")
