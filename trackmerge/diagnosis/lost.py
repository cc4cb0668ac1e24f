"""Names a rank whose process ended without closing, or that was still at work when the run ended."""

from __future__ import annotations

from trackmerge.diagnosis.rule import Evidence
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.records import Finding, RankStatus


class LostRanks:
    """The hub learns of a loss from the rank's connection, and tells the roster."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster

    def examine(self, evidence: Evidence) -> list[Finding]:
        return [_finding(status, evidence.wall) for status in self._roster.take_lost()]


def _finding(status: RankStatus, wall: float) -> Finding:
    where = "before its first step" if status.step is None else f"after step {status.step}"
    if status.state == "cut off":
        text = (
            f"rank {status.rank} on {status.host} was cut off {where}: rank 0 had closed, and its wait for the "
            "others ran out. The last points lack this rank. Raise TRACKMERGE_CLOSE_TIMEOUT, or put a barrier before "
            "close."
        )
        return Finding("cut_off", status.rank, wall, status.step, f"Rank {status.rank} was cut off", text)
    text = (
        f"rank {status.rank} on {status.host} was lost {where}: its process ended without closing. "
        "Merging goes on without it."
    )
    return Finding("lost", status.rank, wall, status.step, f"Rank {status.rank} was lost", text)
