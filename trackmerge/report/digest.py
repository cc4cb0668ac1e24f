"""Reads all attempts of a run, and each time only what is new."""

from __future__ import annotations

from collections.abc import Iterator

from trackmerge.journal.attempt import Attempt
from trackmerge.model.records import Finding
from trackmerge.report.account.whole import Account, account, ledger_for
from trackmerge.report.curves import Curves
from trackmerge.report.inventory import Inventory


class RunContents:
    """With `thin=False` it learns the names only, which is all that a tracker's view needs."""

    def __init__(self, attempts: list[Attempt], *, thin: bool = True) -> None:
        self.attempts = attempts
        self.inventory = Inventory()
        self.curves = Curves()
        self.findings: list[Finding] = []
        self.finding_attempts: list[int] = []  # For each finding, the index of its attempt.
        self.positions = [0] * len(attempts)
        self._ledgers = list(map(ledger_for, attempts))
        self._thin = thin
        self._current = 0

    def account(self) -> Account:
        return account(self.attempts, self._ledgers, self.findings)

    def read(self) -> Iterator[int]:
        """Yields the number of bytes read so far, so that the caller can show progress or stop."""
        # An earlier attempt is read once. If it is damaged, that is said once too.
        for number in range(self._current, len(self.attempts)):
            self._current = number
            for entry in self.attempts[number].entries(self.positions[number]):
                self.inventory.add(entry)
                self.findings += entry.findings
                self.finding_attempts += [number] * len(entry.findings)
                if self._thin:
                    self._ledgers[number].add(entry.points)
                    self.curves.add(number, entry.points)
                self.positions[number] = entry.end
                yield sum(self.positions)
