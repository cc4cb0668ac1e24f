"""What state a job and its ranks are in. A hub's last word on them may be long out of date."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from trackmerge.journal.attempt import Attempt
from trackmerge.model.findings import Finding
from trackmerge.model.rank_status import RankStatus

JobState = Literal["running", "stalled", "finished", "failed", "killed"]


def job_state(attempt: Attempt, findings: list[Finding]) -> JobState:
    """From the attempt's arranged findings. A job whose hub has fallen silent counts as killed."""
    if outcome := attempt.status().outcome:
        return outcome
    if any(finding.kind == "crash" for finding in findings):
        return "failed"
    if not attempt.running():
        return "killed"
    return "stalled" if any(finding.is_lasting_stall for finding in findings) else "running"


def rank_states(attempt: Attempt, findings: list[Finding]) -> Iterator[tuple[RankStatus, str]]:
    status, is_running = attempt.status(), attempt.running()
    raised = {rank for finding in findings if finding.kind == "crash" for rank in finding.ranks}
    stuck = {rank for finding in findings if finding.is_lasting_stall for rank in finding.ranks}
    for rank in status.ranks:
        state: str = rank.state
        if rank.raised or rank.rank in raised:
            state = "failed"
        elif state in ("live", "silent") and not is_running:
            state = "killed" if status.outcome in (None, "killed") else "not closed"
        elif state == "closed" and status.outcome == "killed":
            state = "killed"
        elif state == "live" and rank.rank in stuck:
            state = "stalled"
        elif state == "awaited" and not is_running:
            state = "never seen"
        yield rank, state
