"""Notices that the whole job is slower than it was, at once or gradually."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from trackmerge.diagnosis.rule import Evidence, ended
from trackmerge.merge.roster import Roster
from trackmerge.model.code import Place
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.records import Points, Table

_BLOCK, _LEAST_BLOCK = 20, 4  # Steps, or points where each stands for several.
_WORST = 0.1  # This share of a block is left out, since a rank's pause is a long step for those that wait.
_RECENT = 4  # Blocks.
_ELEVATED = 1.08  # Below this factor, the job is as quick as it was.
# By the factor: for how many steps it must last, and for how many seconds, or for what share of a younger job.
_PROOF = ((1.8, 80, 0.0, 0.0), (1.35, 100, 600.0, 0.2), (1.15, 200, 1_800.0, 0.3))
_LEAST_MS, _LEAST_SECONDS = 5.0, 1.0  # Lost in each step, and in all.
_PHASES = ("data", "forward", "backward", "sync", "optimizer", "other")
_MAX_SNAPSHOTS = 512


class _Block(NamedTuple):
    """Some steps in a row."""

    level: float  # Their usual length.
    steps: Table
    lengths: Table
    time: float
    phases: dict[str, float]


class Slowdown:
    """The yardstick is the quickest that the job has been for two blocks in a row."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster, self._every = roster, config.every_n_steps
        self._size = max(_BLOCK // self._every, _LEAST_BLOCK)
        self._waiting = np.empty((0, 3))  # The step, time and length of the points that fill no block yet.
        self._phases: dict[str, float] = {}  # The latest of each.
        self._recent: deque[_Block] = deque(maxlen=_RECENT)
        self._best: _Block | None = None
        self._began, self._model = math.inf, 0
        self._since: tuple[int, float] | None = None  # The step and time from which it has been elevated.
        self._lasted = [(0, 0.0)] * len(_PROOF)  # For each factor, in steps and seconds.
        self._finding: Finding | None = None
        self._code: list[tuple[int, dict[Place, float]]] = []  # The functions' seconds, by the step reached.

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.code and self._recent:
            self._note_code(evidence)
        if evidence.points is None or not len(fresh := self._lengths(evidence.points)):
            return []
        if (model := self._roster.ranks[0].heartbeat.model) != self._model:  # Another model has another pace.
            self._model, self._best, self._since = model, None, None
            self._recent.clear()
        waiting = np.concatenate([self._waiting, fresh])
        whole = len(waiting) // self._size * self._size
        blocks, self._waiting = waiting[:whole].reshape(-1, self._size, 3), waiting[whole:]
        levels = np.sort(blocks[:, :, 2])[:, : self._size - math.ceil(_WORST * self._size)].mean(axis=1)
        findings = []
        for level, block in zip(levels.tolist(), blocks, strict=True):
            self._recent.append(_Block(level, block[:, 0], block[:, 2], block[-1, 1], self._phases))
            findings += self._judge(evidence)
        return findings

    def _lengths(self, points: Points) -> Table:
        table, found = points.table, np.empty((0, 3))
        for number, key in enumerate(points.keys):
            if key.phase in ("step", *_PHASES):
                own = table[(table["key"] == number) & (table["revision"] == 0) & np.isfinite(table["value"])]
                if key.phase == "step":
                    found = np.column_stack([own["step"], own["time"], own["value"]])
                elif len(own):
                    earlier = self._phases.get(
                        key.phase, usual := float(np.median(own["value"][-self._size :]))
                    )
                    weight = min(len(own) / self._size, 1)
                    self._phases = self._phases | {key.phase: earlier + weight * (usual - earlier)}
        return found

    def _judge(self, evidence: Evidence) -> list[Finding]:
        recent, block = self._recent, self._recent[-1]
        self._began = min(self._began, block.time)
        if len(recent) > 1 and (self._best is None or max(recent[-2].level, block.level) < self._best.level):
            self._best = block._replace(level=max(recent[-2].level, block.level))
        if (best := self._best) is None:
            return []
        self._follow(block, best.level)
        if self._finding and all(each.level < _ELEVATED * best.level for each in recent):
            over, self._finding = self._finding, None
            return [ended(over, int(recent[0].steps[0]) - 1)]
        # A slow rank has its own finding.
        if self._since is None or not (
            self._finding or (self._is_proven(block) and "straggler" not in evidence.lasting)
        ):
            return []
        level = float(np.median([each.level for each in recent]))
        lost = level - best.level
        if lost < _LEAST_MS or lost * (block.steps[-1] - self._since[0]) < 1000 * _LEAST_SECONDS:
            return []
        self._finding = self._describe(best, block, level, self._since[0], evidence.wall)
        return [self._finding]

    def _follow(self, block: _Block, best: float) -> None:
        """How long it has been slower by each factor. One quicker block in four does not end that."""
        recent = self._recent
        if block.level >= _ELEVATED * best and self._since is None:
            steps, lengths = (
                np.concatenate([getattr(each, name) for each in recent]) for name in ("steps", "lengths")
            )
            above = np.where(lengths > (best + max(block.level, np.median(lengths[-3:]))) / 2, 1, -1)
            self._since = int(steps[np.argmin(np.append(0, np.cumsum(above))[:-1])]), block.time
        elif self._since and max(block.level, recent[-2].level) < _ELEVATED * best:
            self._since = None
        if self._since is None:
            self._lasted = [(0, 0.0)] * len(_PROOF)
            return
        count = self._size * self._every
        seconds = count * block.level / 1000  # A pause within a slow spell does not make that longer.
        for number, (factor, *_) in enumerate(_PROOF):
            if block.level >= factor * best:
                self._lasted[number] = self._lasted[number][0] + count, self._lasted[number][1] + seconds
            elif recent[-2].level < factor * best:
                self._lasted[number] = 0, 0.0

    def _is_proven(self, block: _Block) -> bool:
        age = block.time - self._began
        return any(
            steps >= least_steps and seconds >= min(least_seconds, share * age)
            for (steps, seconds), (_, least_steps, least_seconds, share) in zip(
                self._lasted, _PROOF, strict=True
            )
        )

    def _describe(self, best: _Block, block: _Block, level: float, since: int, wall: float) -> Finding:
        lost, earlier = level - best.level, self._finding
        since = since if earlier is None or earlier.since_step is None else earlier.since_step
        rises = {name: ms - best.phases.get(name, 0.0) for name, ms in block.phases.items()}
        phase = max(rises, key=rises.__getitem__, default=None)
        phase = phase if phase and rises[phase] >= lost / 3 else None
        text = (
            f"the job has slowed down since step {since:,}: a step takes {level:,.0f} ms, against {best.level:,.0f} ms "
            f"before. That costs {lost / level:.0%} of the time."
        )
        text += f" Most of the rise is in {phase}." if phase else ""
        if place := self._grown_function(since, lost):
            text += f" It is spent in {place}."
        time, step = earlier.time if earlier else wall, int(block.steps[-1])
        return Finding(
            "slowdown",
            None,
            time,
            step,
            "The job has slowed down",
            text,
            (),
            lost / level,
            phase,
            since,
            subject="slowdown",
        )

    def _note_code(self, evidence: Evidence) -> None:
        seconds: dict[Place, float] = {}
        for code in evidence.code:
            if code.part in ("data", "other"):
                seconds[code.place] = seconds.get(code.place, 0.0) + code.seconds
        step = int(self._waiting[-1, 0] if len(self._waiting) else self._recent[-1].steps[-1])
        self._code = [*self._code[:: 1 + (len(self._code) >= _MAX_SNAPSHOTS)], (step, seconds)]

    def _grown_function(self, since: int, lost: float) -> Place | None:
        """One whose time in each step has grown by a third of the loss."""
        before = [each for each in self._code if each[0] <= since]
        after = self._code[len(before) :]
        if len(after) < 2 or after[-1][0] <= after[0][0]:
            return None
        now, then = _pace(after[0], after[-1]), _pace(before[0], before[-1]) if before else {}
        rises = {place: ms - then.get(place, 0.0) for place, ms in now.items()}
        place = max(rises, key=rises.__getitem__, default=None)
        return place if place and rises[place] >= lost / 3 and (then or len(before) != 1) else None


def _pace(first: tuple[int, dict[Place, float]], last: tuple[int, dict[Place, float]]) -> dict[Place, float]:
    """Milliseconds a step."""
    steps = last[0] - first[0]
    return (
        {place: 1000 * (total - first[1].get(place, 0.0)) / steps for place, total in last[1].items()}
        if steps > 0
        else {}
    )
