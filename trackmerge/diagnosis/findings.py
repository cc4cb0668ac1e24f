"""Gathers the findings of every rule, keeps them up to date, and decides which changes are news."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from trackmerge.diagnosis.bottlenecks import BlindSpot, HeavyStage, HostBound, Imbalance, InputBound
from trackmerge.diagnosis.failures import Crashes, LostRanks
from trackmerge.diagnosis.memory import Leaks
from trackmerge.diagnosis.numerics import Divergence, FirstNonfinite
from trackmerge.diagnosis.rule import Evidence, Lasting, Rule
from trackmerge.diagnosis.slowdown import Slowdown
from trackmerge.diagnosis.stall import Stalls
from trackmerge.diagnosis.straggler import Stragglers
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding, latest
from trackmerge.model.notices import FailOpen

# By the name that turns each off.
RULES: dict[str, Callable[[Roster, Config], Rule]] = {
    "lost": LostRanks,
    "crash": Crashes,
    "nonfinite": FirstNonfinite,
    "straggler": Stragglers,
    "imbalance": Lasting.of(Imbalance),
    "heavy_stage": Lasting.of(HeavyStage),
    "input_bound": Lasting.of(InputBound),
    "host_bound": Lasting.of(HostBound),
    "waiting": BlindSpot,
    "slowdown": Slowdown,
    "memory": Leaks,
    "divergence": Divergence,
    "stall": Stalls,
}
_MAX_LOST_NAMED = 8  # When a launcher tears a large job down, further ranks get no text of their own.
_NOTICEABLE = 0.005  # A change of cost that is worth storing.
_MUCH, _MUCH_POINTS = 1.5, 0.1  # One that a person hears of: by this factor, and by this share of a step.


class Diagnosis:
    """Shows the evidence to every rule. A rule that raises costs one warning."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._rules: list[tuple[Rule, FailOpen]] = []
        for name, make in RULES.items():
            guard = FailOpen(f"the check {name!r}")
            if name not in config.disabled_checks:
                with guard:
                    self._rules.append((make(roster, config), guard))
        self._stored: dict[str, Finding] = {}  # The latest of each subject.
        self._told: dict[str, Finding] = {}  # What a person has last heard of it.
        self._new: list[Finding] = []

    def recall(self, findings: list[Finding]) -> None:
        """Takes over what an earlier hub has reported."""
        self._stored = {_subject(finding): finding for finding in latest(findings)}
        self._told = dict(self._stored)

    def examine(self, evidence: Evidence) -> None:
        if evidence.points is not None:
            lasting = (each.kind for each in self._stored.values() if each.until_step is None)
            evidence = evidence._replace(lasting=frozenset(lasting))
        for rule, guard in self._rules:
            with guard:
                for finding in rule.examine(evidence):
                    self._note(finding)

    def take(self) -> list[Finding]:
        """A finding that has changed several times since the last call comes once, as news if any change was."""
        new, self._new = self._new, []
        news = {finding.subject for finding in new if not finding.is_minor}
        return [
            replace(each, is_minor=each.subject not in news)
            for each in latest(new)
            if not (each.is_withdrawn and each.subject in news)
        ]

    def _note(self, finding: Finding) -> None:
        subject = _subject(finding)
        stored, told = self._stored.get(subject), self._told.get(subject)
        if stored and not (finding.subject and _differs(finding, stored)):
            return
        # A finding that cannot be stored must fail here, and not in the journal, beside values.
        finding = msgspec.msgpack.decode(msgspec.msgpack.encode(finding), type=Finding)
        if finding.kind in ("lost", "cut_off") and self._count(finding.kind) >= _MAX_LOST_NAMED:
            finding = replace(finding, text="")
        if told and not _differs_much(finding, told):
            finding = replace(finding, is_minor=True)
        else:
            self._told[subject] = finding
        self._stored[subject] = finding
        self._new.append(finding)

    def _count(self, kind: str) -> int:
        return sum(finding.kind == kind for finding in self._stored.values())


def _subject(finding: Finding) -> str:
    """Findings with the same subject are one. A stall at another step is new, and so are further errors."""
    if finding.subject:
        return finding.subject
    if finding.kind == "aftermath":
        return f"aftermath {zlib.crc32(finding.text.encode())}"
    rank = None if finding.kind == "divergence" else finding.rank
    return f"{finding.kind} {rank} {finding.step if finding.kind in ('stall', 'resumed') else None}"


def _differs(one: Finding, other: Finding) -> bool:
    facts = ((each.title, each.ranks, each.phase, each.since_step, each.until_step) for each in (one, other))
    return len(set(facts)) > 1 or abs((one.cost or 0) - (other.cost or 0)) >= _NOTICEABLE


def _differs_much(new: Finding, told: Finding) -> bool:
    """Only a turn for the worse is news."""
    if new.until_step is not None:
        return False
    cost, earlier = new.cost or 0.0, told.cost or 0.0
    return not set(new.ranks) <= set(told.ranks) or cost >= max(_MUCH * earlier, earlier + _MUCH_POINTS)
