"""Notices that one stage of a pipeline has more work than the others."""

from __future__ import annotations

import numpy as np

from trackmerge.diagnosis.rule import Evidence, list_ranks
from trackmerge.diagnosis.work import Peers
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.records import Finding

_LEAST_SHARE = 0.08  # Of a step.
_LEAST_MS = 5.0
_ALIKE_STEPS = 0.1


class HeavyStage:
    """It blames no rank: the work is badly divided, and no machine is at fault."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster

    def examine(self, evidence: Evidence) -> list[Finding]:
        if (work := evidence.work) is None:
            return []
        stages = [peers for peers in work.groups if self._is_stage(peers)]
        if len(stages) < 2:
            return []
        levels, step_time = list(map(_level, stages)), work.step_time
        # Stages keep pace with each other. Ranks with another job, such as an evaluator, do not.
        if np.ptp([np.median(peers.length) for peers in stages]) > _ALIKE_STEPS * step_time:
            return []
        heavy, most = stages[int(np.argmax(levels))], max(levels)
        cost = most - float(np.average(levels, weights=[len(peers.ranks) for peers in stages]))
        if cost < max(_LEAST_SHARE * step_time, _LEAST_MS):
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


def _level(peers: Peers) -> float:
    """The work of a typical rank. Of two it takes the faster, so that a straggler does not make its stage heavy."""
    return float(np.sort(np.median(peers.work, axis=0))[(len(peers.ranks) - 1) // 2])
