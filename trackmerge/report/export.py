"""Every member's values at full resolution, as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterator
from typing import TextIO

from trackmerge.journal.attempt import Attempt
from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, RANK_MASK, Key, Points, Scope
from trackmerge.model.redaction import printable

COLUMNS = ("attempt", "key", "step", "visit", "time", "rank", "node", "gpu", "value", "weight")


class Export:
    """Run `survey` and then `write`. Each reads the journal once, and yields the bytes read so far."""

    def __init__(self, attempts: list[Attempt], wanted: Callable[[str], bool], ranks: frozenset[int]) -> None:
        self.written = 0
        self.missing = 0  # Values of which the journal kept only the merged point.
        self._attempts, self._wanted, self._ranks = attempts, wanted, ranks
        self._ends = [0] * len(attempts)
        self._revisions: list[dict[tuple[Key, int, int], int]] = [{} for _ in attempts]
        self._user_names: set[str] = set()
        self._fields: dict[Key, str | None] = {}

    def survey(self) -> Iterator[int]:
        """Finds the points that were corrected later, and the names that the user has taken."""
        for number, attempt in enumerate(self._attempts):
            for entry in attempt.entries(rows=False):
                points, self._ends[number] = entry.points, entry.end
                self._user_names.update(key.name for key in points.keys if key.scope == Scope.USER)
                revised = points.table[points.table["revision"] > 0]
                for key, visit, slot, revision in revised[["key", "visit", "slot", "revision"]].tolist():
                    self._revisions[number][points.keys[key], visit, slot] = revision
                yield sum(self._ends)

    def write(self, file: TextIO) -> Iterator[int]:
        file.write(",".join(COLUMNS) + "\n")
        terminal = file.isatty()
        for number, attempt in enumerate(self._attempts):
            nodes = {status.rank: status.node for status in attempt.status().ranks if status.host}
            # It stops where the survey did, although the job may have written more since.
            for entry in attempt.entries(rows=False) if self._ends[number] else ():
                file.writelines(self._lines(number, entry.points, nodes, terminal))
                yield sum(self._ends[:number]) + entry.end
                if entry.end >= self._ends[number]:
                    break

    def _lines(self, number: int, points: Points, nodes: dict[int, int], terminal: bool) -> Iterator[str]:
        bounds, attempt = points.bounds(), self._attempts[number].folder.name
        columns = points.table[["key", "visit", "slot", "revision", "step", "time"]].tolist()
        for index, (key_number, visit, slot, revision, step, time) in enumerate(columns):
            key = points.keys[key_number]
            field = self._field(key, terminal)
            if field is None or revision < self._revisions[number].get((key, visit, slot), 0):
                continue
            place = f",,{slot / 1000:.3f}" if key.sampled else f"{step},{visit},{time:.6f}"
            for member, value, weight in self._shares(points, index, bounds):
                if (who := self._who(key, member, nodes)) is not None:
                    self.written += 1
                    yield f"{attempt},{field},{place},{who},{value!r},{weight}\n"

    def _shares(self, points: Points, index: int, bounds: list[int]) -> list[tuple[int, float, object]]:
        if len(points.shares):
            return list(points.shares[bounds[index] : bounds[index + 1]].tolist())
        point = points.table[index]
        if point["count"] == 1:
            return [(int(point["min_member"]), float(point["value"]), "")]
        self.missing += int(point["count"])
        return []

    def _who(self, key: Key, member: int, nodes: dict[int, int]) -> str | None:
        if key.scope == Scope.NODE_SAMPLE:
            chosen = not self._ranks or any(nodes.get(rank) == member for rank in self._ranks)
            return f",{member}," if chosen else None
        rank, part = member & RANK_MASK, member >> PART_SHIFT
        if self._ranks and rank not in self._ranks:
            return None
        return f"{rank},{nodes.get(rank, '')},{part - 1 if part else ''}"

    def _field(self, key: Key, terminal: bool) -> str | None:
        if key not in self._fields:
            name = key.name if key.scope == Scope.USER else keys.yielding(key.name, self._user_names)
            self._fields[key] = _quoted(printable(name) if terminal else name) if self._wanted(name) else None
        return self._fields[key]


def _quoted(name: str) -> str:
    # A spreadsheet would run such a name as a formula. A leading quote is doubled, so that names stay distinct.
    if name.startswith(("'", "\t", "\r")) or name.lstrip().startswith(("=", "+", "-", "@")):
        name = "'" + name
    buffer = io.StringIO()
    csv.writer(buffer).writerow([name.replace("\0", "\\x00")])
    return buffer.getvalue().removesuffix("\r\n")
