"""Notices that the whole job has stopped, says for whom it is waiting, and says when it goes on."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from trackmerge.diagnosis.deadlock import Deadlock, analyse
from trackmerge.diagnosis.progress import Progress
from trackmerge.diagnosis.rule import Evidence, list_ranks, name_rank
from trackmerge.merge.roster import Rank, Roster
from trackmerge.model.config import Config
from trackmerge.model.frames import Queues
from trackmerge.model.records import Finding, Points

_GAP_FACTOR = 3
_PAUSE_FACTOR = 2
_STACK_WAIT = 15.0  # A rank that has never logged sends its stack only now and then.
_LOOK_INTERVAL = 0.5
_MAX_STACKS = 2


class _Sighting(NamedTuple):
    """The last stack that a rank has sent since the job stopped, and what came with it."""

    stack: str = ""
    queues: Queues | None = None


class Stalls:
    """Reports a stall once, while the job is still stuck. It names only ranks that others are seen to wait for."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster, self._timeout = roster, config.stall_timeout
        self._progress = Progress(roster)
        self._timed_step: int | None = None  # For a job that is timed, but logs nothing.
        self._sightings: dict[int, _Sighting] = {}
        self._looked = -math.inf
        self._shared: set[frozenset[str]] = set()
        self._said = self._blamed = False  # After a report that blames no one, a rank may still be named.
        self._undecided = False

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.points is not None:
            self._note_step(evidence.points)
        if not evidence.is_turn:
            return []
        if (gap := self._progress.follow(evidence.now)) is not None:
            said, self._said, self._blamed, self._undecided = self._said, False, False, False
            self._sightings.clear()
            text = f"the stall is over: the job made progress again after {gap:,.0f} s."
            if said:
                return [Finding("resumed", None, evidence.wall, self._last_step, "The stall is over", text)]
        if evidence.closing or self._blamed or evidence.now - self._looked < _LOOK_INTERVAL:
            return []
        self._looked = evidence.now
        if (finding := self._check(evidence.now, evidence.wall)) is None:
            return []
        self._said, self._blamed = True, finding.rank is not None
        return [finding]

    @property
    def _last_step(self) -> int | None:
        return self._timed_step if self._roster.last_step is None else self._roster.last_step

    def _note_step(self, points: Points) -> None:
        timed = [number for number, key in enumerate(points.keys) if key.phase]
        if timed and self._roster.last_step is None:
            self._timed_step = int(points.table["step"][np.isin(points.table["key"], timed)].max())

    def _check(self, now: float, wall: float) -> Finding | None:
        patience = max(self._timeout, _GAP_FACTOR * self._progress.longest_gap)
        quiet, ranks = now - self._progress.latest, self._roster.ranks
        if not patience / 2 <= quiet < math.inf:
            return None
        live = [rank for rank in ranks if rank.status.state in ("live", "silent") and rank.origin]
        silent = [rank for rank in live if now - rank.heard > self._roster.least_silence]
        heard = [rank for rank in live if now - rank.heard <= self._roster.least_silence]
        for rank in heard:
            if rank.heartbeat.stack:
                self._sightings[rank.status.rank] = _Sighting(rank.heartbeat.stack, rank.heartbeat.queues)
        # Each rank must itself have said that it is still stuck, or have fallen silent.
        if (
            len(ranks) < 2
            or not heard
            or min(rank.heard for rank in heard) - self._progress.latest < patience
        ):
            return None
        queues = {r.status.rank: seen for r in heard if (seen := self._sight(r).queues) is not None}
        if len(queues) < len(heard) and quiet < patience + _STACK_WAIT:
            return None
        if any(r.status.state == "lost" and r.heard > self._progress.latest - patience for r in ranks):
            return None  # That is the cause, and it has been said.
        blocked = [rank.status.rank for rank in heard if rank.heartbeat.in_collective]
        deadlock = analyse(queues, blocked)
        if not (self._progress.begun or deadlock.lines or deadlock.culprits or blocked):
            return None  # The job is still setting up.
        suspects = silent or [ranks[number] for number in deadlock.culprits]
        if any(rank.heartbeat.paused for rank in suspects or heard) and quiet < _PAUSE_FACTOR * self._timeout:
            return None
        lead = f"no rank has made progress for {quiet:,.0f} s"
        if silent:
            # In the course of a long checkpoint, a call may well hold Python's lock for a few seconds.
            sure = not self._undecided or any(now - rank.heard > patience / 2 for rank in silent)
            return self._frozen(silent, lead, deadlock, now, wall) if sure else None
        if suspects:
            return self._awaited(suspects, heard, lead, deadlock, wall)
        first, self._undecided = not self._undecided, True
        worth_saying = first and (len(live) > 1 or deadlock.lines)
        return self._alike(heard, lead, deadlock, wall) if worth_saying else None

    def _sight(self, rank: Rank) -> _Sighting:
        return self._sightings.get(rank.status.rank, _Sighting())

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
        for rank in list({self._sight(rank).stack: rank for rank in reversed(culprits)}.values())[::-1][:3]:
            lines += [f"Rank {rank.status.rank} is {self._place(rank)}, at:"]
            lines += [self._sight(rank).stack or "  (no stack came)"]
        numbers = set(deadlock.culprits)
        if rest := [rank for rank in heard if rank.status.rank not in numbers]:
            usual = Counter(self._sight(rank).stack for rank in rest).most_common(1)[0][0]
            typical = next(rank for rank in rest if self._sight(rank).stack == usual)
            lines += [f"Rank {typical.status.rank}, like most of the rest, is {self._place(typical)}, at:"]
            lines += usual.splitlines()[-6:]
        return self._blame(culprits, wall, lines)

    def _alike(self, heard: list[Rank], lead: str, deadlock: Deadlock, wall: float) -> Finding | None:
        stacks = Counter(self._sight(rank).stack for rank in heard)
        if frozenset(stacks) in self._shared:
            return None
        self._shared.add(frozenset(stacks))
        comfort = "" if deadlock.lines else " If this is a long evaluation or checkpoint, all is well."
        lines = [f"{lead}, and no rank stands out.{comfort}", *deadlock.lines]
        for state, words in (("closed", "Closed already"), ("awaited", "Not connected yet")):
            if gone := [rank.status.rank for rank in self._roster.ranks if rank.status.state == state]:
                lines.append(f"{words}: {list_ranks(gone)}.")
        for stack, _ in stacks.most_common(_MAX_STACKS):
            there = [rank.status.rank for rank in heard if self._sight(rank).stack == stack]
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
            "stall", first, wall, step, f"Rank {first} has stalled", "\n".join(lines), tuple(others)
        )
