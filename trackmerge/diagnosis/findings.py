"""Gathers the findings of every rule, and reports each of them once."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import msgspec

from trackmerge.diagnosis.bottlenecks import BlindSpot, HeavyStage, HostBound, Imbalance, InputBound
from trackmerge.diagnosis.failures import Crashes, LostRanks
from trackmerge.diagnosis.numerics import Divergence, FirstNonfinite
from trackmerge.diagnosis.rule import Evidence, Rule
from trackmerge.diagnosis.stall import Stalls
from trackmerge.diagnosis.straggler import Stragglers
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.notices import FailOpen

# By the name that turns each off.
RULES: dict[str, Callable[[Roster, Config], Rule]] = {
    "lost": LostRanks,
    "crash": Crashes,
    "nonfinite": FirstNonfinite,
    "straggler": Stragglers,
    "imbalance": Imbalance,
    "heavy_stage": HeavyStage,
    "input_bound": InputBound,
    "host_bound": HostBound,
    "waiting": BlindSpot,
    "divergence": Divergence,
    "stall": Stalls,
}
_MAX_LOST_NAMED = 8  # When a launcher tears a large job down, further ranks get no text of their own.


class Diagnosis:
    """Shows the evidence to every rule, and keeps the new findings. A rule that raises costs one warning."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._rules: list[tuple[Rule, FailOpen]] = []
        for name, make in RULES.items():
            guard = FailOpen(f"the check {name!r}")
            if name not in config.disabled_checks:
                with guard:
                    self._rules.append((make(roster, config), guard))
        self._reported: set[tuple[str, int | None, int | None]] = set()
        self._new: list[Finding] = []

    def recall(self, findings: list[Finding]) -> None:
        """Takes over what an earlier hub has reported."""
        self._reported.update(map(_subject, findings))

    def examine(self, evidence: Evidence) -> None:
        for rule, guard in self._rules:
            with guard:
                for finding in rule.examine(evidence):
                    self._note(finding)

    def _note(self, finding: Finding) -> None:
        if _subject(finding) in self._reported:
            return
        # A finding that cannot be stored must fail here, and not in the journal, beside values.
        finding = msgspec.msgpack.decode(msgspec.msgpack.encode(finding), type=Finding)
        unnamed = finding.kind in ("lost", "cut_off") and self._count(finding.kind) >= _MAX_LOST_NAMED
        self._reported.add(_subject(finding))
        self._new.append(msgspec.structs.replace(finding, text="") if unnamed else finding)

    def take(self) -> list[Finding]:
        new, self._new = self._new, []
        return new

    def _count(self, kind: str) -> int:
        return sum(reported == kind for reported, _, _ in self._reported)


def _subject(finding: Finding) -> tuple[str, int | None, int | None]:
    """Findings with the same subject are repeats.

    A stall at another step is new, and so are further errors. A run has one first NaN, and diverges once.
    """
    rank = None if finding.kind in ("nonfinite", "divergence") else finding.rank
    if finding.kind == "aftermath":
        return finding.kind, None, zlib.crc32(finding.text.encode())
    return finding.kind, rank, finding.step if finding.kind in ("stall", "resumed") else None
