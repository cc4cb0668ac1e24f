"""Finds what slows the job down when no single rank is at fault: uneven work, a heavy stage, or slow input or code.

Each rule looks at a window of recent steps, and blames no rank. It reports only a cost that exceeds both a share of
the step (`_SHARE`) and a number of milliseconds (`_MS`).
"""

from __future__ import annotations

import numpy as np

from trackmerge.diagnosis.rule import Evidence
from trackmerge.diagnosis.work import Peers, Work, blame_collector, by_function, phase_of, place_of
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.notices import Once
from trackmerge.model.records import Table
from trackmerge.model.words import list_ranks

_IMBALANCE_SHARE = 0.1  # Of a step.
_IMBALANCE_MS = 10.0
_IMBALANCE_OUTLIERS = 3  # So many of the worst steps are ignored.
_MOST_OF_ONE_RANK = 0.75  # A rank that causes more of the waiting than this is a straggler.
_IMBALANCE_ADVICE = {
    "data": "Give the loader more workers or a larger prefetch_factor, and look for samples that are slow to read.",
    "": "If samples differ in length, pack them, or batch them by length, so that each rank gets equal work.",
}

_HEAVY_STAGE_SHARE = 0.08  # Of a step.
_HEAVY_STAGE_MS = 5.0
_ALIKE_STEPS = 0.1  # The stages' step times may differ by this share.

_INPUT_SHARE = 0.25
_INPUT_MS = 10.0
# So many of the worst steps are ignored. They are few, since with n workers every nth step has all the waiting.
_INPUT_OUTLIERS = 2

_HOST_SHARE = 0.25
_HOST_MS = 10.0
_HOST_OUTLIERS = 3

_COMPARABLE_SHARE = 0.25


class Imbalance:
    """Notices that the job waits for a different rank in each step."""

    def __init__(self, roster: Roster, config: Config) -> None:
        pass

    def examine(self, evidence: Evidence) -> list[Finding]:
        work = evidence.work
        if work is None or not (uneven := list(filter(_is_uneven, work.groups))):
            return []
        peers = max(uneven, key=lambda each: _spread(each.work).mean())
        return [_imbalance_finding(work, peers, evidence.wall)]


def _spread(times: Table) -> Table:
    """For each step, how far the slowest rank is above the mean."""
    spread: Table = times.max(axis=1) - times.mean(axis=1)
    return spread


def _is_uneven(peers: Peers) -> bool:
    work, least = peers.work, max(_IMBALANCE_SHARE * float(np.median(peers.length)), _IMBALANCE_MS)
    changing = np.sort(_spread(work - np.median(work, axis=0)))[:-_IMBALANCE_OUTLIERS]
    if (
        len(peers.ranks) < 2
        or min(changing.mean(), np.sort(_spread(work))[:-_IMBALANCE_OUTLIERS].mean()) < least
    ):
        return False
    caused = np.bincount(work.argmax(axis=1), _spread(work))
    # Ranks that do not wait for each other have steps as uneven as their work.
    waited = (
        _spread(peers.length).mean() < _spread(work).mean() or _spread(work - peers.length).mean() > least
    )
    return bool(caused.max() <= _MOST_OF_ONE_RANK * caused.sum() and waited)


def _imbalance_finding(work: Work, peers: Peers, wall: float) -> Finding:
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
        f"average one, most of all in the {place_of(part).rstrip(',')}. That costs the job "
        f"{share:.0%} of each {step_time:,.0f} ms step"
        f"{', with the differences between stages' if len(stages) > 1 else ''}. "
    )
    advice = blame_collector(cost, excess(peers.collecting)) or _IMBALANCE_ADVICE.get(
        part, _IMBALANCE_ADVICE[""]
    )
    return Finding(
        "imbalance",
        None,
        wall,
        work.step,
        "The work is uneven",
        text + advice,
        cost=share,
        phase=phase_of(part),
    )


class HeavyStage:
    """Notices that one stage of a pipeline has more work than the others."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster

    def examine(self, evidence: Evidence) -> list[Finding]:
        if (work := evidence.work) is None:
            return []
        stages = [peers for peers in work.groups if self._is_stage(peers)]
        if len(stages) < 2:
            return []
        levels, step_time = list(map(_typical_work, stages)), work.step_time
        # Stages keep pace with each other. Ranks with another job, such as an evaluator, do not.
        if np.ptp([np.median(peers.length) for peers in stages]) > _ALIKE_STEPS * step_time:
            return []
        heavy, most = stages[int(np.argmax(levels))], max(levels)
        cost = most - float(np.average(levels, weights=[len(peers.ranks) for peers in stages]))
        if cost < max(_HEAVY_STAGE_SHARE * step_time, _HEAVY_STAGE_MS):
            return []
        name = "one stage" if heavy.stage is None else f"stage {heavy.stage}"
        text = (
            f"{name} of the pipeline ({list_ranks(heavy.ranks)}) has more work than the others: {most:,.0f} ms a "
            f"step, against {most - cost:,.0f} ms on average. That costs the job {cost / step_time:.0%} of each "
            f"{step_time:,.0f} ms step. Move layers out of that stage, and count the embedding, the output layer and "
            "the loss when you divide the model."
        )
        title = f"{name.capitalize()} has the most work"
        return [Finding("heavy_stage", None, evidence.wall, work.step, title, text, cost=cost / step_time)]

    def _is_stage(self, peers: Peers) -> bool:
        """Stages are compared only if the work of each is known."""
        if self._roster.ranks[peers.ranks[0]].heartbeat.model:
            return {"forward", "backward"} <= peers.parts.keys()
        return peers.stage is not None and bool(peers.work.any())


def _typical_work(peers: Peers) -> float:
    """The work of a typical rank. Of two it takes the faster, so that a straggler does not make its stage heavy."""
    return float(np.sort(np.median(peers.work, axis=0))[(len(peers.ranks) - 1) // 2])


class InputBound:
    """Notices that every rank spends much of each step waiting for data. The cost is the quickest rank's wait."""

    def __init__(self, roster: Roster, config: Config) -> None:
        pass

    def examine(self, evidence: Evidence) -> list[Finding]:
        work = evidence.work
        if work is None or not all("data" in peers.parts for peers in work.groups):
            return []
        data = np.concatenate([each.parts["data"] - each.collecting for each in work.groups], axis=1).clip(0)
        length = np.concatenate([peers.length for peers in work.groups], axis=1)
        usual = np.argsort(data.mean(axis=1))[:-_INPUT_OUTLIERS]
        if data[usual].mean(axis=0).min() < max(_INPUT_SHARE * length[usual].mean(), _INPUT_MS):
            return []
        quickest = data.mean(axis=0).argmin()
        least = float(data[:, quickest].mean())
        step_time = least + float(np.sort((length - data)[:, quickest])[:-_INPUT_OUTLIERS].mean())
        amount = f"{least:,.0f} ms of each {step_time:,.0f} ms step ({least / step_time:.0%})"
        text = (
            f"every rank waits for data for at least {amount}. Give the loader more workers, keep them with "
            "persistent_workers=True, or move the data to a faster disk."
        )
        title = "The job waits for data"
        return [
            Finding(
                "input_bound",
                None,
                evidence.wall,
                work.step,
                title,
                text,
                cost=least / step_time,
                phase="data",
            )
        ]


class HostBound:
    """Notices that one function holds up every rank, in step after step. The cost is the quickest rank's time in it."""

    def __init__(self, roster: Roster, config: Config) -> None:
        pass

    def examine(self, evidence: Evidence) -> list[Finding]:
        if (work := evidence.work) is None:
            return []
        host = np.concatenate([peers.host for peers in work.groups], axis=1)
        length = np.concatenate([peers.length for peers in work.groups], axis=1)
        usual = np.argsort(host.mean(axis=1))[:-_HOST_OUTLIERS]
        held_up, step_time = (
            host[usual].mean(axis=0),
            float(length[usual].min(axis=1).mean()),
        )  # Without waits for a pause.
        least = max(_HOST_SHARE * step_time, _HOST_MS)
        if held_up.min() < least:
            return []
        # The samples say which share of a rank's time outside the phases each function has.
        ranks = [by_function(code, with_data=False) for peers in work.groups for code in peers.code]
        costs = {
            place: min(
                ms * own.get(place, 0.0) / max(sum(own.values()), ms)
                for own, ms in zip(ranks, held_up.tolist(), strict=True)
            )
            for place in ranks[0]
        }
        place = max(costs, key=costs.__getitem__, default=None)
        if place is None or (cost := costs[place]) < least:
            return []
        text = (
            f"{cost:,.0f} ms of each {step_time:,.0f} ms step ({cost / step_time:.0%}) are in {place}, on every "
            "rank, and the model waits for it. Move that work to a DataLoader's workers or to a background thread, "
            "or do it less often."
        )
        title = f"The job waits for {place.function}"
        return [
            Finding(
                "host_bound",
                None,
                evidence.wall,
                work.step,
                title,
                text,
                cost=cost / step_time,
                phase="other",
            )
        ]


class BlindSpot:
    """Says once if a slow card could not be found, because most of a step may hide waiting. That is no finding."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster, self._once = roster, Once()

    def examine(self, evidence: Evidence) -> list[Finding]:
        for peers in evidence.work.groups if evidence.work and self._roster.on_nccl else ():
            share = float(peers.work.mean() / peers.length.mean())
            is_blind = peers.parts.keys().isdisjoint(("forward", "backward")) and share < _COMPARABLE_SHARE
            if len(peers.ranks) > 1 and is_blind:
                self._once.warn(
                    "a slow card cannot be found in this job: only %d%% of a step can be compared between ranks, "
                    "because the rest holds collectives whose waiting is not timed. Set TORCH_NCCL_ENABLE_TIMING=1, "
                    'or put timed(name, kind="work") around work that has no collective.',
                    round(100 * share),
                )
        return []
