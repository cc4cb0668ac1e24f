"""Notices that the whole job has stopped, says for whom it is waiting, and says when it goes on.

A job has stalled when no rank has made progress for the stall timeout, and for several times its longest recent gap.
The finding then blames the ranks that the others wait for in a collective, or the few that have fallen silent. If
there are none, it shows where the ranks are.

On NCCL silence says little. A rank that waits goes on launching kernels until its queue is full, and compiled code
then blocks with Python's lock in hand. So there the ranks that can still be heard are asked first. Those
with nothing unfinished are named if the rest wait or are silent. If all that are heard wait, up to half may be named
for their silence. In a compiled job that is only a single one, and only if no heard card can be the stuck one.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trackmerge.diagnosis.deadlock import Deadlock, analyse
from trackmerge.diagnosis.failures import NEAR_TIMEOUT
from trackmerge.diagnosis.progress import Progress
from trackmerge.diagnosis.rule import Evidence, name_rank
from trackmerge.merge.roster import Rank, Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Queues
from trackmerge.model.records import Points
from trackmerge.model.words import list_ranks

_GAP_FACTOR = 3
_PAUSE_FACTOR = 2
_STACK_WAIT = 15.0  # A rank that has never logged sends its stack only now and then.
_CHECK_INTERVAL = 0.5
_MAX_STACKS = 2
_LASTING = 10  # Frames that show progress.
_TIMING_HINT = "If a card is stuck in a kernel, run with TORCH_NCCL_ENABLE_TIMING=1 to"


class _Snapshot(NamedTuple):
    """The last stack that a rank has sent since the job stopped, and what came with it."""

    stack: str = ""
    queues: Queues | None = None


@dataclass
class _Stirring:
    """The signs of life since a stall was reported at `step`."""

    gap: float
    step: int | None
    moves: int = 0


class Stalls:
    """Reports a stall once, while the job is still stuck. It names only ranks that others are seen to wait for."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster, self._timeout = roster, config.stall_patience
        self._may_end = bool(
            config.exit_on_stall
        )  # Then a lone rank's stall is one too, and so is any repeat.
        self._busy = -math.inf  # When a rank was last seen to run without making progress.
        self._progress = Progress(roster)
        self._timed_step: int | None = None  # For a job that is timed, but logs nothing.
        self._snapshots: dict[int, _Snapshot] = {}
        self._checked = -math.inf
        self._reported_stacks: set[frozenset[str]] = set()
        self._reported = self._blamed = False  # After a report that blames no one, a rank may still be named.
        self._undecided = False
        self._stalled_at: int | None = None
        self._stirring: _Stirring | None = None

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.points is not None:
            self._note_step(evidence.points)
        if not evidence.is_turn:
            return []
        if (gap := self._progress.follow(evidence.now)) is not None:
            if self._reported and not self._stirring:
                self._stirring = _Stirring(gap, self._stalled_at)
            self._reported = self._blamed = self._undecided = False
            self._snapshots.clear()
        if (stirring := self._stirring) and self._goes_on(stirring, has_moved=gap is not None):
            self._stirring = None
            text = f"the stall is over: the job made progress again after {stirring.gap:,.0f} s."
            return [Finding("resumed", None, evidence.wall, self._last_step, "The stall is over", text)]
        if self._may_end:
            self._time_stall(evidence.now)
        if evidence.closing or self._blamed or evidence.now - self._checked < _CHECK_INTERVAL:
            return []
        self._checked = evidence.now
        if (finding := self._check(evidence.now, evidence.wall)) is None:
            return []
        self._reported, self._blamed = True, finding.rank is not None
        self._stalled_at, self._stirring = self._last_step, None
        return [finding]

    def _time_stall(self, now: float) -> None:
        """Ranks may also hang on one that has gone, whose finding then stands for that of the stall."""
        roster = self._roster
        if any(rank.heartbeat.busy and now - rank.heard < roster.least_silence for rank in roster.ranks):
            self._busy = now
        has_failed = bool(roster.crashes) or any(rank.status.state == "lost" for rank in roster.ranks)
        is_found = self._reported or (has_failed and self._progress.begun)
        roster.stalled_for = now - max(self._progress.latest, self._busy) if is_found else 0.0

    def _goes_on(self, stirring: _Stirring, *, has_moved: bool) -> bool:
        """Ranks that are being killed also leave their phases, log and write. So it takes a new step, or more."""
        if (
            self._roster.is_ending
            or self._roster.crashes
            or any(rank.status.state == "lost" for rank in self._roster.ranks)
        ):
            return False
        ranks = self._roster.ranks
        is_doomed = any(0 < NEAR_TIMEOUT * r.heartbeat.nccl_timeout <= r.heartbeat.waiting for r in ranks)
        stirring.moves += has_moved and not is_doomed
        return self._last_step != stirring.step or stirring.moves >= _LASTING

    @property
    def _last_step(self) -> int | None:
        return self._timed_step if self._roster.last_step is None else self._roster.last_step

    def _note_step(self, points: Points) -> None:
        timed = [number for number, key in enumerate(points.keys) if key.phase]
        if timed and self._roster.last_step is None:
            self._timed_step = int(points.table["step"][np.isin(points.table["key"], timed)].max())

    def _check(self, now: float, wall: float) -> Finding | None:
        roster, quiet = self._roster, now - self._progress.latest
        before_abort = self._time_before_abort(now) if roster.on_nccl and quiet > 1 else math.inf
        patience = min(max(self._timeout, _GAP_FACTOR * self._progress.longest_gap), before_abort)
        if not patience / 2 <= quiet < math.inf or (len(roster.ranks) < 2 and not self._may_end):
            return None
        live = [rank for rank in roster.ranks if rank.status.state in ("live", "silent") and rank.origin]
        silent = [rank for rank in live if now - rank.heard > roster.least_silence]
        heard = [rank for rank in live if now - rank.heard <= roster.least_silence]
        for rank in heard:
            if rank.heartbeat.stack:
                self._snapshots[rank.status.rank] = _Snapshot(rank.heartbeat.stack, rank.heartbeat.queues)
        queues = {r.status.rank: seen for r in heard if (seen := self._snapshot(r).queues) is not None}
        if not self._is_certain(heard, silent, now, patience):
            return None
        if len(queues) < len(heard) and quiet < patience + _STACK_WAIT:
            return None
        blocked = [rank.status.rank for rank in heard if rank.heartbeat.in_collective]
        deadlock = analyse(queues, blocked, len(silent) if roster.on_nccl else 0)
        may_be_launching = silent and any(rank.heartbeat.compiled for rank in live)
        if not (self._progress.begun or deadlock.lines or deadlock.culprits or may_be_launching):
            return None  # The job is still setting up.
        frozen = silent if self._silence_blames(silent, heard, deadlock) else []
        suspects = frozen or [roster.ranks[number] for number in deadlock.culprits]
        is_paused = any(rank.heartbeat.paused for rank in suspects or live)
        if is_paused and quiet < min(_PAUSE_FACTOR * self._timeout, before_abort):
            return None
        lead = f"no rank has made progress for {quiet:,.0f} s"
        if frozen:
            return self._frozen(frozen, lead, deadlock, now, wall)
        deadlock = deadlock._replace(lines=[*deadlock.lines, *self._on_silence(silent)])
        if suspects:
            return self._awaited(suspects, heard, lead, deadlock, wall)
        first, self._undecided = not self._undecided, True
        worth_saying = first and (len(live) > 1 or deadlock.lines or self._may_end)
        timing_helps = any(rank.heartbeat.can_show_starts for rank in live)
        if timing_helps and deadlock.all_wait and not any(own.timed for own in queues.values()):
            can_name = not (silent or any(own.exchanging for own in queues.values()))
            gain = (
                "have its rank named"
                if can_name
                else "see which in the record that torch dumps at its timeout"
            )
            deadlock.lines.append(f"{_TIMING_HINT} {gain}.")
        return self._alike(heard, lead, deadlock, wall) if worth_saying else None

    def _time_before_abort(self, now: float) -> float:
        """A stall must be told before NCCL's timeout ends the ranks that wait."""
        timeouts = (
            rank.heartbeat.nccl_timeout
            for rank in self._roster.ranks
            if rank.heartbeat.waiting
            or (rank.status.state != "closed" and now - rank.heard > self._roster.least_silence)
        )
        return NEAR_TIMEOUT * min(filter(None, timeouts), default=math.inf)

    def _is_certain(self, heard: list[Rank], silent: list[Rank], now: float, patience: float) -> bool:
        """Each rank has said that it is still stuck, or has long been silent, and no failure explains the stop."""
        roster, latest = self._roster, self._progress.latest
        if not (heard or (silent and (roster.on_nccl or self._may_end))):
            return False  # The whole job is suspended.
        if min((rank.heard for rank in heard), default=now) - latest < patience:
            return False
        # In the course of a long checkpoint, a call may well hold Python's lock for a few seconds.
        if any(now - rank.heard <= patience / 2 for rank in silent):
            return False
        gone = (r for r in roster.ranks if r.status.state == "lost" or r.status.rank in roster.crashes)
        return not any(rank.heard > latest - patience for rank in gone)

    def _silence_blames(self, silent: list[Rank], heard: list[Rank], deadlock: Deadlock) -> bool:
        if not 0 < len(silent) <= len(heard):
            return False
        if not self._roster.on_nccl:
            return True
        if deadlock.culprits or not deadlock.all_wait or len(silent) + len(heard) < len(self._roster.ranks):
            return False
        if any(rank.heartbeat.compiled for rank in self._roster.ranks):
            return len(silent) == 1 and deadlock.points_outside
        return True

    def _on_silence(self, silent: list[Rank]) -> list[str]:
        if not silent:
            return []
        ranks = list_ranks([rank.status.rank for rank in silent])
        why = "A rank that only waits can fall silent too, when it launches compiled code and its card's queue is full."
        return [
            f"Nothing comes from {ranks}. {why}" if self._roster.on_nccl else f"Nothing comes from {ranks}."
        ]

    def _snapshot(self, rank: Rank) -> _Snapshot:
        return self._snapshots.get(rank.status.rank, _Snapshot())

    def _frozen(self, silent: list[Rank], lead: str, deadlock: Deadlock, now: float, wall: float) -> Finding:
        first, *more = silent = sorted(silent, key=lambda rank: rank.heard)
        text = (
            f"{lead}, and {self._name(first)} has sent nothing for {now - first.heard:,.0f} s. Its process is "
            f"frozen, cut off, or in a call that holds Python's lock. It was last seen {self._place(first)}."
        )
        text += f" Also silent: {list_ranks(sorted(rank.status.rank for rank in more))}." if more else ""
        return self._blame(silent, wall, [text, *deadlock.lines])

    def _awaited(
        self, culprits: list[Rank], heard: list[Rank], lead: str, deadlock: Deadlock, wall: float
    ) -> Finding:
        first, more = culprits[0], list_ranks([rank.status.rank for rank in culprits[1:]])
        lines = [
            f"{lead}, and {self._name(first)} is the odd one out{f', with {more}' if more else ''}: "
            f"{deadlock.charge}. It is {self._place(first)}."
        ]
        lines += deadlock.lines
        for rank in list({self._snapshot(rank).stack: rank for rank in reversed(culprits)}.values())[::-1][
            :3
        ]:
            lines += [f"Rank {rank.status.rank} is {self._place(rank)}, at:"]
            lines += [self._snapshot(rank).stack or "  (no stack came)"]
        numbers = set(deadlock.culprits)
        if rest := [rank for rank in heard if rank.status.rank not in numbers]:
            usual = Counter(self._snapshot(rank).stack for rank in rest).most_common(1)[0][0]
            typical = next(rank for rank in rest if self._snapshot(rank).stack == usual)
            like = ", like most of the rest," * (len(rest) > 1)
            lines += [f"Rank {typical.status.rank}{like} is {self._place(typical)}, at:"]
            lines += usual.splitlines()[-6:]
        return self._blame(culprits, wall, lines)

    def _alike(self, heard: list[Rank], lead: str, deadlock: Deadlock, wall: float) -> Finding | None:
        stacks = Counter(self._snapshot(rank).stack for rank in heard)
        if frozenset(stacks) in self._reported_stacks and not self._may_end:
            return None
        self._reported_stacks.add(frozenset(stacks))
        caveat = "" if deadlock.lines else " If this is a long evaluation or checkpoint, all is well."
        lines = [f"{lead}, and no rank stands out.{caveat}", *deadlock.lines]
        for state, words in (("closed", "Closed already"), ("awaited", "Not connected yet")):
            if gone := [rank.status.rank for rank in self._roster.ranks if rank.status.state == state]:
                lines.append(f"{words}: {list_ranks(gone)}.")
        for stack, _ in stacks.most_common(_MAX_STACKS):
            there = [rank.status.rank for rank in heard if self._snapshot(rank).stack == stack]
            everyone = len(there) == len(self._roster.ranks)
            lines += ["All ranks are at:" if everyone else f"The stack of {list_ranks(there)}:", stack]
        return Finding(
            "stall", None, wall, self._last_step, "The job is making no progress", "\n".join(lines)
        )

    def _name(self, rank: Rank) -> str:
        return name_rank(self._roster, rank.status.rank)

    def _place(self, rank: Rank) -> str:
        beat = rank.heartbeat
        where = f"in phase {beat.phase}" if beat.phase else "outside any timed phase"
        if beat.step is not None:
            return f"{where} after step {beat.step}"
        if self._last_step is None:
            return f"{where}, before the first step"
        return f"{where} (the job's last step is {self._last_step})"

    def _blame(self, ranks: list[Rank], wall: float, lines: list[str]) -> Finding:
        first, *others = (rank.status.rank for rank in ranks)
        step = self._last_step if ranks[0].heartbeat.step is None else ranks[0].heartbeat.step
        return Finding(
            "stall",
            first,
            wall,
            step,
            f"Rank {first} has stalled",
            "\n".join(lines),
            tuple(others),
            phase=ranks[0].heartbeat.phase or None,
        )
