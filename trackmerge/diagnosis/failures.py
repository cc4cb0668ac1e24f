"""Names the ranks that ended badly: with an error, without closing, or too late for the run."""

from __future__ import annotations

import signal

from trackmerge.diagnosis.readings import LastReadings
from trackmerge.diagnosis.rule import Evidence, name_rank
from trackmerge.merge.roster import Rank, Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Crash, Death
from trackmerge.model.rank_status import RankStatus
from trackmerge.model.words import list_ranks

_SETTLING = 2.0  # For an earlier error that is still on its way.
_WAIT_FOR_CAUSE = 15.0  # A rank may end its connections long before it exits.
NEAR_TIMEOUT = 0.8  # Of a timeout, since a wait is noticed a little after it has begun.
_SETTLING_OF_SILENCE = (
    2.0  # A loss is noticed this soon after the least silence, if the rank was not silent before.
)


class Crashes:
    """Names the rank that raised first, and tells its error from those that follow from it.

    A failed connection or collective is never the cause while any rank has an error of its own, or is lost.
    """

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster
        self._new: dict[int, Crash] = {}
        self._known: set[int] = set()  # The ranks whose errors are new or reported.
        self._since = 0.0
        self._cause = ""  # Names the first failure, once that has been reported.
        self._memory = LastReadings(len(roster.ranks))

    def examine(self, evidence: Evidence) -> list[Finding]:
        self._memory.observe(evidence.points)
        if not evidence.is_turn or self._roster.is_ending:
            return []
        for number, crash in self._roster.crashes.items():
            if number not in self._known:
                self._known.add(number)
                self._since = self._since if self._new else evidence.now
                self._new[number] = crash
        if not self._new:
            return []
        lost = [rank.status.rank for rank in self._roster.ranks if rank.status.state == "lost"]
        explained = self._cause or lost or not all(crash.in_communication for crash in self._new.values())
        if not evidence.closing and evidence.now - self._since < (
            _SETTLING if explained else _WAIT_FOR_CAUSE
        ):
            return []
        crashes, self._new = self._new, {}
        first = min(crashes, key=lambda rank: (crashes[rank].in_communication, crashes[rank].time))
        if lost and crashes[first].in_communication:
            self._cause = self._cause or f"the loss of {list_ranks(lost)}"
        if self._cause:
            text = " ".join(self._others(crashes))
            return [
                Finding("aftermath", None, evidence.wall, None, "Further errors", text[0].lower() + text[1:])
            ]
        return [self._first(first, crashes.pop(first), crashes)]

    def _first(self, rank: int, crash: Crash, others: dict[int, Crash]) -> Finding:
        step = self._roster.ranks[rank].status.step
        if step is None and (last := self._roster.last_step) is not None:
            where = f"(the job's last step is {last})"
        else:
            where = "before it logged a step" if step is None else f"after step {step}"
        sentences = [f"{name_rank(self._roster, rank)} raised first, {where}: {crash.summary}"]
        sentences += [f"Your innermost line is {crash.line}"] * bool(crash.line)
        if crash.in_communication:
            sentences.append(
                "That is a failed collective or connection, so the cause may lie on another rank."
            )
        else:
            self._cause = f"the error on rank {rank}"
        if crash.out_of_memory and (memory := self._memory.describe(self._roster.ranks[rank].status)):
            sentences.append(memory)
        text = "\n".join(filter(None, [*sentences, *self._others(others), crash.traceback]))
        if crash.in_communication:
            return Finding("crash", None, crash.time, step, "A collective failed", text)
        return Finding("crash", rank, crash.time, step, f"Rank {rank} failed", text)

    def _others(self, crashes: dict[int, Crash]) -> list[str]:
        followers = sorted(rank for rank, crash in crashes.items() if crash.in_communication)
        sentences = []
        if followers:
            link = f", which only follows from {self._cause}" if self._cause else " too"
            sentences.append(f"Communication then failed on {list_ranks(followers)}{link}.")
        if own := sorted(crashes.keys() - followers, key=lambda rank: crashes[rank].time):
            sentences.append(
                f"Another error came later on {list_ranks(sorted(own))}, first on rank {own[0]}: "
                f"{crashes[own[0]].summary}"
            )
        return sentences


class LostRanks:
    """Names a rank whose process ended without closing, or that was still at work when the run ended.

    The hub learns of a loss from the rank's connection, and tells the roster. A rank with an error is left to
    `Crashes`. On NCCL, the ranks that wait for a failed or stuck one raise nothing: torch aborts them at its timeout,
    or their launcher kills them. Their end is an aftermath, which names no rank.
    """

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster, self._stall_timeout = roster, config.stall_timeout
        self._tells_crashes = "crash" not in config.disabled_checks
        self._has_lost, self._memory = False, LastReadings(len(roster.ranks))
        self._followers: list[int] = []  # Those that are still to be told of, in one finding.
        self._cause = ""
        self._since = 0.0

    def examine(self, evidence: Evidence) -> list[Finding]:
        self._memory.observe(evidence.points)
        if not evidence.is_turn or (self._roster.awaits_witness(evidence.now) and not evidence.closing):
            return []
        findings = []
        lost = [self._roster.ranks[status.rank] for status in self._roster.take_lost()]
        for status in (
            rank.status for rank in sorted(lost, key=lambda rank: not (rank.death and rank.death.is_fault))
        ):
            if self._roster.is_ending or (status.rank in self._roster.crashes and self._tells_crashes):
                continue
            if cause := self._earlier_cause(self._roster.ranks[status.rank], evidence.now):
                self._cause, self._since = self._cause or cause, evidence.now
                self._followers.append(status.rank)
            else:
                self._has_lost = True
                death = self._roster.ranks[status.rank].death
                findings.append(
                    _loss_finding(status, death or Death(), self._memory.describe(status), evidence.wall)
                )
        if self._followers and (evidence.closing or evidence.now - self._since >= _SETTLING):
            ranks, self._followers = list_ranks(sorted(self._followers)), []
            text = f"{ranks} ended without closing, after {self._cause}. That is no sign of a fault there."
            findings.append(Finding("aftermath", None, evidence.wall, None, "Further ranks ended", text))
        return findings

    def _earlier_cause(self, rank: Rank, now: float) -> str:
        if not self._roster.on_nccl:
            return ""
        if any(not crash.in_communication for crash in self._roster.crashes.values()):
            return "the error on another rank"
        beat, silence = rank.heartbeat, now - rank.heard
        waited = beat.waiting
        if silence > self._roster.least_silence + _SETTLING_OF_SILENCE:
            waited += silence
        if beat.nccl_timeout and waited >= NEAR_TIMEOUT * beat.nccl_timeout:
            return f"waiting for as long as NCCL's timeout of {beat.nccl_timeout:,.0f} s allows"
        if waited and self._has_lost:
            return "the loss of another rank"
        return (
            "a long wait for other ranks"
            if waited and (self._cause or waited >= NEAR_TIMEOUT * self._stall_timeout)
            else ""
        )


def _loss_finding(status: RankStatus, death: Death, memory: str, wall: float) -> Finding:
    where = "before its first step" if status.step is None else f"after step {status.step}"
    if status.state == "cut off":
        text = (
            f"rank {status.rank} on {status.host} was cut off {where}: rank 0 had closed, and its wait for the "
            "others ran out. The last points lack this rank. Raise TRACKMERGE_CLOSE_TIMEOUT, or put a barrier before "
            "close."
        )
        return Finding("cut_off", status.rank, wall, status.step, f"Rank {status.rank} was cut off", text)
    if death.for_memory:
        how = "the kernel killed it for lack of memory"
    elif death.signal in signal.valid_signals() and death.signal < signal.SIGRTMIN:
        name = signal.Signals(death.signal).name
        how = f"its process ended without closing, by {name} ({signal.strsignal(death.signal)})"
    else:
        how = "its process ended without closing" + (
            f", with exit code {death.exit_code}" if death.exit_code else ""
        )
    lines = [f"rank {status.rank} on {status.host} was lost {where}: {how}. {memory}".rstrip()]
    lines += ["It was at:", death.stack] if death.stack else []
    return Finding("lost", status.rank, wall, status.step, f"Rank {status.rank} was lost", "\n".join(lines))
