"""The one shape that every rule has."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from trackmerge.diagnosis.work import Work
from trackmerge.merge.roster import Roster
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Frame
from trackmerge.model.records import Points


class Evidence(NamedTuple):
    """What is new. A rule is shown each batch of points, each window and each report, and once in a turn nothing."""

    now: float  # On the roster's clock.
    wall: float  # In Unix seconds.
    points: Points | None = None
    closing: bool = False  # The job is being wound up, so silence means nothing.
    work: Work | None = None
    report: Frame | None = None  # One with checksums.

    @property
    def is_turn(self) -> bool:
        return self.points is None and self.work is None and self.report is None


class Rule(Protocol):
    """Made with the roster and the config. It may repeat a finding, since `Diagnosis` passes each on once."""

    def examine(self, evidence: Evidence) -> list[Finding]: ...


def list_ranks(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
    return f"rank{'s' * (len(numbers) > 1)} {listed}" if numbers else ""


def name_rank(roster: Roster, rank: int) -> str:
    return f"rank {rank} on {roster.ranks[rank].status.host}"
