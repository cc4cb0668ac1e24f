"""The one shape that every rule has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from trackmerge.diagnosis.work import Work
from trackmerge.merge.roster import Roster
from trackmerge.model.code import Code
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Frame
from trackmerge.model.records import Points

_WINDOWS_WITHOUT = 6  # After so many in a row, a finding is over.


class Evidence(NamedTuple):
    """What is new. A rule is shown each batch of points, each window and each report, and once in a turn nothing."""

    now: float  # On the roster's clock.
    wall: float  # In Unix seconds.
    points: Points | None = None
    closing: bool = False  # The job is being wound up, so silence means nothing.
    work: Work | None = None
    report: Frame | None = None  # One with checksums, or with a loss that is not finite.
    code: Sequence[Code] = ()  # In some turns, the functions' seconds so far.
    lasting: frozenset[str] = frozenset()  # With points, the kinds of the findings that are not over.

    @property
    def is_turn(self) -> bool:
        return self.points is None and self.work is None and self.report is None


class Rule(Protocol):
    """Made with the roster and the config. It may repeat a finding, since `Diagnosis` passes on only what is new."""

    def examine(self, evidence: Evidence) -> list[Finding]: ...


class Lasting:
    """Gives a beginning and an end to the finding of a rule that judges each window of steps by itself."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._finding: Finding | None = None
        self._last_seen = self._without = 0

    @classmethod
    def of(cls, make: Callable[[Roster, Config], Rule]) -> Callable[[Roster, Config], Rule]:
        return lambda roster, config: cls(make(roster, config))

    def examine(self, evidence: Evidence) -> list[Finding]:
        if (work := evidence.work) is None:
            return []
        earlier = self._finding
        for found in self._rule.examine(evidence):
            since, time = (earlier.since_step, earlier.time) if earlier else (work.steps[0], found.time)
            self._finding = replace(found, subject=found.kind, since_step=since, time=time)
            self._last_seen, self._without = work.steps[-1], 0
            return [self._finding]
        self._without += 1
        if earlier and self._without == _WINDOWS_WITHOUT:
            return [ended(earlier, self._last_seen)]
        return []


def ended(finding: Finding, step: int) -> Finding:
    text = f"this was so from step {finding.since_step} until step {step}, and is over: {finding.text}"
    return replace(finding, until_step=step, title=f"{finding.title}, until step {step}", text=text)


def name_rank(roster: Roster, rank: int) -> str:
    return f"rank {rank} on {roster.ranks[rank].status.host}"
