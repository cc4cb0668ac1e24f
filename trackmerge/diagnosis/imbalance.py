"""Notices that the job waits for a different rank in each step."""

from __future__ import annotations

import numpy as np

from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.work import Peers, Work, blame_collector, place_of
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.records import Finding, Table

_LEAST_SHARE = 0.1  # Of a step.
_LEAST_MS = 10.0
_HICCUPS = 3  # So many of the worst steps are no evidence.
_MOST_OF_ONE_RANK = 0.75
_ADVICE = {
    "data": "Give the loader more workers or a larger prefetch_factor, and look for samples that are slow to read.",
    "": "If samples differ in length, pack them, or batch them by length, so that each rank gets equal work.",
}


class Imbalance:
    """It blames no rank."""

    def __init__(self, roster: Roster, config: Config) -> None:
        pass

    def examine(self, evidence: Evidence) -> list[Finding]:
        work = evidence.work
        if work is None or not (uneven := list(filter(_is_uneven, work.groups))):
            return []
        peers = max(uneven, key=lambda each: _spread(each.work).mean())
        return [_finding(work, peers, evidence.wall)]


def _spread(times: Table) -> Table:
    """For each step, how far the slowest rank is above the mean."""
    spread: Table = times.max(axis=1) - times.mean(axis=1)
    return spread


def _is_uneven(peers: Peers) -> bool:
    work, least = peers.work, max(_LEAST_SHARE * float(np.median(peers.length)), _LEAST_MS)
    changing = np.sort(_spread(work - np.median(work, axis=0)))[:-_HICCUPS]
    if len(peers.ranks) < 2 or min(changing.mean(), np.sort(_spread(work))[:-_HICCUPS].mean()) < least:
        return False
    caused = np.bincount(work.argmax(axis=1), _spread(work))
    # Ranks that do not wait for each other have steps as uneven as their work.
    waited = (
        _spread(peers.length).mean() < _spread(work).mean() or _spread(work - peers.length).mean() > least
    )
    return bool(caused.max() <= _MOST_OF_ONE_RANK * caused.sum() and waited)


def _finding(work: Work, peers: Peers, wall: float) -> Finding:
    slowest, steps = peers.work.argmax(axis=1), np.arange(len(peers.work))

    def excess(times: Table) -> float:
        return float((times[steps, slowest] - times.mean(axis=1)).mean())

    cost, step_time = excess(peers.work), float(peers.length.mean())
    # Every stage waits for the slowest rank of any.
    stages = [each for each in work.groups if each is peers or None not in (each.stage, peers.stage)]
    share = float(_spread(np.concatenate([each.work for each in stages], axis=1)).mean()) / step_time
    part = max(peers.parts, key=lambda name: excess(peers.parts[name]))
    text = (
        f"the ranks' work is uneven, and the slowest rank keeps changing: it works {cost:,.0f} ms longer than the "
        f"average one, most of all in the {place_of(part, loader=peers.loader)}. That costs the job "
        f"{share:.0%} of each {step_time:,.0f} ms step"
        f"{', with the differences between stages' if len(stages) > 1 else ''}. "
    )
    advice = blame_collector(cost, excess(peers.collecting)) or _ADVICE.get(part, _ADVICE[""])
    return Finding("imbalance", None, wall, work.step, "The work is uneven", text + advice, cost=share)
