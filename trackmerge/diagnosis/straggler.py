"""Names the rank that holds its peers up, step after step.

Whole steps say nothing, because ranks that wait for each other all take equally long. So it compares their work.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from trackmerge.diagnosis.rule import Evidence, list_ranks
from trackmerge.diagnosis.work import Peers, blame_collector, by_function, place_of
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.records import RANK_MASK, Points, Table

_LEAST_SHARE = 0.08  # Of a step.
_LEAST_MS = 2.0
_LATE_STEPS = 0.8
_COMPARED = 16  # So many peers show what is usual for a function.

_THROTTLE_REASONS = {
    "gpu/throttled_thermal": "heat",
    "gpu/throttled_power": "its power limit",
    "gpu/throttled_hardware": "a hardware slowdown",
}
_CLOCK = "gpu/sm_clock_mhz"
_SAMPLES_KEPT = 10
_THROTTLED_SHARE = 0.3
_SLOW_CLOCK = 0.95


class _Verdict(NamedTuple):
    """Ranks are columns of the peers' tables, and times are milliseconds a step."""

    suspect: int
    cost: float
    step_time: float
    slow: list[int]  # Others that are slower than the rest too.


class Stragglers:
    """Names a rank that is persistently slower than its peers, and each such rank once."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster
        self._throttling = Throttling()
        self._mentioned: set[int] = set()

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.points is not None and len(evidence.points.shares):
            self._throttling.observe(evidence.points)
        if evidence.work is None:
            return []
        findings = []
        for peers in evidence.work.groups:
            verdict = _judge(peers) if len(peers.ranks) > 1 else None
            if verdict and (rank := peers.ranks[verdict.suspect]) not in self._mentioned:
                others = tuple(peers.ranks[column] for column in verdict.slow)
                self._mentioned.update((rank, *others))
                words = f"Rank {rank} is slow", self._explain(peers, verdict)
                cost = verdict.cost / verdict.step_time
                findings.append(
                    Finding("straggler", rank, evidence.wall, evidence.work.step, *words, others, cost)
                )
        return findings

    def _explain(self, peers: Peers, verdict: _Verdict) -> str:
        suspect, cost = verdict.suspect, verdict.cost
        status = self._roster.ranks[peers.ranks[suspect]].status
        extras = {name: float(np.median(_excess(times, suspect))) for name, times in peers.parts.items()}
        part = max(extras, key=extras.__getitem__)
        what, times, extra = place_of(part), peers.parts[part], extras[part]
        if extra < cost / 3:
            what, times, extra = "own work", peers.work, cost
        own = float(np.median(times[:, suspect]))
        sentences = [
            f"rank {status.rank} on {status.host}{f' ({status.gpu})' if status.gpu else ''} is slow: its {what} "
            f"takes {own:,.0f} ms a step, against {max(own - extra, 0):,.0f} ms on the other ranks, over "
            f"{len(times)} recent steps.",
            f"That costs the job {cost:,.0f} ms of each {verdict.step_time:,.0f} ms step "
            f"({cost / verdict.step_time:.0%}).",
            _blame_function(peers, suspect, cost),
            blame_collector(cost, float(np.median(_excess(peers.collecting, suspect)))),
            self._throttling.describe(status.rank, peers.ranks),
        ]
        if verdict.slow:
            sentences.append(f"Also unlike the rest: {list_ranks([peers.ranks[n] for n in verdict.slow])}.")
        return " ".join(filter(None, sentences))


def _blame_function(peers: Peers, suspect: int, cost: float) -> str:
    """A sentence, if one function makes up a third of the cost."""
    others = [by_function(code) for column, code in enumerate(peers.code[:_COMPARED]) if column != suspect]
    extras = {
        place: own - float(np.median([other.get(place, 0.0) for other in others]))
        for place, own in by_function(peers.code[suspect]).items()
    }
    place = max(extras, key=extras.__getitem__, default=None)
    return f"The extra time is in {place}." if place and extras[place] >= cost / 3 else ""


def _judge(peers: Peers) -> _Verdict | None:
    levels = np.median(peers.work, axis=0)
    suspect = int(levels.argmax())
    step_time = float(np.median(peers.length[:, suspect]))
    least = max(_LEAST_SHARE * step_time, _LEAST_MS)
    excess = _excess(peers.work, suspect)
    cost = float(np.median(excess))
    late = excess > max(cost / 4, least / 2)
    if cost < least or late.mean() < _LATE_STEPS or late[-3:].sum() < 2:
        return None
    # Where nobody waits for it, a rank with more work holds no one up.
    if -np.median(_excess(peers.length - peers.work, suspect)) < cost / 2:
        return None
    beyond = levels - np.median(np.delete(levels, suspect))
    beyond[suspect] = 0
    unlike = np.abs(beyond) >= max(cost / 4, least)
    if unlike.sum() > (len(levels) - 1) // 8:
        return None
    return _Verdict(suspect, cost, step_time, np.flatnonzero(unlike & (beyond > 0)).tolist())


def _excess(times: Table, suspect: int) -> Table:
    """For each step, how far the suspect is above the median of the others."""
    excess: Table = times[:, suspect] - np.median(np.delete(times, suspect, axis=1), axis=1)
    return excess


class Throttling:
    """Keeps the latest GPU samples that can explain why a rank is slow, for the text of a straggler's finding."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[Table]] = defaultdict(lambda: deque(maxlen=_SAMPLES_KEPT))

    def observe(self, points: Points) -> None:
        wanted = np.array([key.sampled and key.name in (*_THROTTLE_REASONS, _CLOCK) for key in points.keys])
        indices = np.flatnonzero(wanted[points.table["key"]]).tolist()
        bounds = points.bounds() if indices else []
        for index in indices:
            name = points.keys[points.table["key"][index]].name
            self._recent[name].append(points.shares[bounds[index] : bounds[index + 1]].copy())

    def describe(self, rank: int, peers: list[int]) -> str:
        """A sentence or two, or nothing if the rank's GPU is not known to be held back more than its peers'."""
        flags = {reason: self._readings(name, rank, peers) for name, reason in _THROTTLE_REASONS.items()}
        reasons = [
            reason
            for reason, (own, others) in flags.items()
            if len(own) and len(others) and own.mean() - others.mean() >= _THROTTLED_SHARE
        ]
        sentences = [f"Its GPU is throttled by {' and '.join(reasons)}."] if reasons else []
        own, others = self._readings(_CLOCK, rank, peers)
        if len(own) and len(others) and np.median(own) < _SLOW_CLOCK * np.median(others):
            sentences.append(
                f"Its GPU runs at {np.median(own):,.0f} MHz, the others at {np.median(others):,.0f}."
            )
        return " ".join(sentences)

    def _readings(self, name: str, rank: int, peers: list[int]) -> tuple[Table, Table]:
        """The rank's own, and those of its peers."""
        if not self._recent[name]:
            return np.empty(0), np.empty(0)
        shares = np.concatenate(self._recent[name])
        shares = shares[np.isin(shares["member"] & RANK_MASK, peers)]
        own = shares["member"] & RANK_MASK == rank
        return shares["value"][own], shares["value"][~own]
