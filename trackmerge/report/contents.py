"""Joins the overviews of a run's attempts. Only their totals stay apart, so memory hardly grows with their number."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np

from trackmerge.journal.attempt import Attempt
from trackmerge.journal.overview import Summariser
from trackmerge.journal.totals import Totals
from trackmerge.journal.windows import Windows
from trackmerge.model.findings import Finding
from trackmerge.model.records import Chart, Key
from trackmerge.report.account.whole import Account, account, outcome_of
from trackmerge.report.findings import Told, arrange
from trackmerge.report.inventory import Inventory


class RunContents:
    """Without `windows` it has no curves, and is much quicker to read."""

    def __init__(self, *, windows: bool) -> None:
        self.attempts: list[Attempt] = []
        self.inventory = Inventory()
        self.windows = Windows.empty()
        self._findings: list[list[Finding]] = []  # Of each attempt.
        self._totals: list[Totals] = []
        self._reads_windows = windows

    def read(self, attempts: list[Attempt]) -> Iterator[float]:
        """Adds these attempts. Yields the share that is done, so that the caller can show progress or stop."""
        for number, attempt in enumerate(attempts):
            summariser = Summariser.resume(attempt, attempt.config(), windows=self._reads_windows)
            progress = attempt.progress()
            for position in summariser.add(attempt.records(summariser.position)):
                yield (number + progress(position)) / len(attempts)
            summariser.release()
            self._add(attempt, summariser)
            yield (number + 1) / len(attempts)

    def followed_by(self, attempt: Attempt, summariser: Summariser) -> RunContents:
        """A copy with one more attempt, whose summariser is complete and is not used again."""
        other = copy.copy(self)
        other.attempts, other._findings, other._totals = (
            list(self.attempts),
            list(self._findings),
            list(self._totals),
        )
        other.inventory, other.windows = self.inventory.copy(), copy.deepcopy(self.windows)
        other._add(attempt, summariser)
        return other

    def findings(self) -> list[Told]:
        return arrange(zip(self._findings, map(outcome_of, self.attempts), strict=True))

    def account(self, last: float | None = None) -> Account:
        """Of the whole run, or of its `last` seconds."""
        return account(self.attempts, self._totals, self.findings(), last)

    def charts(self) -> list[Chart]:
        """Those of the inventory, with the span of their values as far as the windows have them."""
        spans: dict[Key, tuple[float, float]] = {}
        for key, curve in self.windows.curves().items():
            values = np.concatenate([curve.shares.cells["low"].ravel(), curve.shares.cells["high"].ravel()])
            if len(values := values[np.isfinite(values)]):
                spans[key.without_op()] = float(values.min()), float(values.max())
        charts = self.inventory.charts()
        found = [
            [spans[key] for key in {line.key for line in chart.lines} if key in spans] for chart in charts
        ]
        return [
            chart._replace(span=(min(own)[0], max(high for _, high in own))) if own else chart
            for chart, own in zip(charts, found, strict=True)
        ]

    def _add(self, attempt: Attempt, summariser: Summariser) -> None:
        overview, index = summariser.overview, len(self.attempts)
        self.attempts.append(attempt)
        self.inventory.add(attempt, overview)
        self._findings.append(overview.findings)
        self._totals.append(overview.totals)
        if summariser.windows is not None and index:
            self.windows.add_windows(summariser.windows, index)
        elif summariser.windows is not None:
            self.windows = summariser.windows
