"""Gathers the findings of every rule, and lets none be said twice."""

from __future__ import annotations

import msgspec

from trackmerge.merge.nonfinite import first_nonfinite
from trackmerge.merge.roster import Roster
from trackmerge.records import Config, Finding, Points

_MAX_LOST_NAMED = 8  # When a launcher tears a large job down, further ranks appear in health/lost_rank only.


class Diagnosis:
    def __init__(self, roster: Roster, config: Config) -> None:
        self._said: set[tuple[str, int | None]] = set()
        self._new: list[Finding] = []

    def recall(self, findings: list[Finding]) -> None:
        """Takes over what an earlier hub has said."""
        self._said.update((finding.kind, finding.rank) for finding in findings)

    def observe(self, points: Points) -> None:
        """Looks at newly published points."""
        if not self._count("nonfinite") and (finding := first_nonfinite(points)):
            self.note(finding)

    def check(self, now: float, wall: float) -> None:
        """Looks at what the ranks are doing. `now` is on the roster's clock, and `wall` in Unix seconds."""

    def note(self, finding: Finding) -> None:
        if (finding.kind, finding.rank) in self._said:
            return
        unnamed = finding.kind == "lost" and self._count("lost") >= _MAX_LOST_NAMED
        self._said.add((finding.kind, finding.rank))
        self._new.append(msgspec.structs.replace(finding, text="") if unnamed else finding)

    def take(self) -> list[Finding]:
        new, self._new = self._new, []
        return new

    def _count(self, kind: str) -> int:
        return sum(said == kind for said, _ in self._said)
