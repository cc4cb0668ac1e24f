"""The `runs` layout: the user's run gets their own curves and the findings, and the rest goes beside it.

A backend's writer for the runs beside takes any series, and adds no curve to the user's run. So it also works alone.

They share the sink and the cursor of the user's run, so that resuming, rescuing and `sync` treat them as one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import msgspec

from trackmerge.backends.writer import Fault, Writer
from trackmerge.model.findings import Finding
from trackmerge.model.records import Outcome, Scope, Series, SeriesRow

Run = TypeVar("Run", bound=Hashable)


class RowSplitter(Generic[Run]):
    """Divides rows among several runs. When one fails and the rows come again, the others get no value twice."""

    def __init__(
        self, run_of: Callable[[Series], Run], write: Callable[[Run, list[SeriesRow]], None]
    ) -> None:
        self._run_of, self._write = run_of, write
        self._written: set[tuple[Series, int | None, float]] = set()  # Of the calls that have failed.

    def write(self, rows: list[SeriesRow]) -> None:
        done: list[SeriesRow] = []
        try:
            for run, own in self._divide(rows).items():
                self._write(run, own)
                done += own
        except Exception:
            self._written.update((series, row.step, row.time) for row in done for series in row.values)
            raise
        if self._written:
            self._written -= {(series, row.step, row.time) for row in rows for series in row.values}

    def _divide(self, rows: list[SeriesRow]) -> dict[Run, list[SeriesRow]]:
        divided: dict[Run, list[SeriesRow]] = {}
        for row in rows:
            parts: dict[Run, dict[Series, float]] = {}
            for series, value in row.values.items():
                if not self._written or (series, row.step, row.time) not in self._written:
                    parts.setdefault(self._run_of(series), {})[series] = value
            for run, values in parts.items():
                divided.setdefault(run, []).append(msgspec.structs.replace(row, values=values))
        return divided


class SplitWriter(Writer):
    """One sink with one cursor, made of the writers for the user's run and for the runs beside it."""

    def __init__(self, own: Writer, beside: Writer) -> None:
        super().__init__(own.address)
        self._own, self._beside = own, beside
        self._latest = own  # The one that an error comes from.
        self._splitter = RowSplitter(self._writer_of, self._write)

    @property
    def parts(self) -> tuple[Writer, ...]:
        return self._own, self._beside

    def holder(self, series: Series) -> Writer:
        return self._writer_of(series).holder(series)

    def name(self, series: Series) -> str:
        return self._writer_of(series).name(series)

    def prepare(self) -> None:
        self._own.prepare()
        self._beside.prepare()

    def write(self, rows: list[SeriesRow]) -> None:
        self._splitter.write(rows)

    def after_page(self) -> None:
        self._own.after_page()

    def take_refused(self) -> int:
        return self._own.take_refused() + self._beside.take_refused()

    def authorise(self, credentials: dict[str, str]) -> None:
        self._own.authorise(credentials)
        self._beside.authorise(credentials)

    def judge(self, error: Exception) -> Fault:
        return self._latest.judge(error)

    def announce(self, finding: Finding) -> None:
        self._own.announce(finding)

    def end(self, outcome: Outcome) -> None:
        if self.address.owned:
            self._own.end(outcome)
        self._beside.end(outcome)

    def close(self, outcome: Outcome) -> None:
        self._own.close(outcome)
        self._beside.close(outcome)

    def _writer_of(self, series: Series) -> Writer:
        return self._own if series.is_users or series.key.scope == Scope.HEALTH else self._beside

    def _write(self, writer: Writer, rows: list[SeriesRow]) -> None:
        self._latest = writer
        writer.write(rows)
