"""The latest steps of the ranks that should do equal work, side by side."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trackmerge.diagnosis.waiting import Step, Surveys
from trackmerge.merge.roster import Roster
from trackmerge.model import keys
from trackmerge.model.code import Code, Place
from trackmerge.model.records import Table

WARM_UP = 5
WINDOW = 25
_LEAST_WINDOW = 20
_STRIDE = 8
_USUALLY = 0.8


@dataclass(frozen=True)
class Peers:
    """Milliseconds, with a row for each step and a column for each rank."""

    ranks: list[int]
    stage: int | None
    parts: dict[str, Table]  # Those that are known to be each rank's own work.
    work: Table
    length: Table
    collecting: Table
    host: Table  # Outside the phases.
    code: list[list[Code]]  # For each rank, the functions that held up a mean step.


class Work(NamedTuple):
    """A window of steps, and the step at which the job is."""

    groups: list[Peers]
    step: int
    numbers: list[int]  # Of the window's steps, as the ranks count them.
    steps: list[int]  # And as the user does.

    @property
    def step_time(self) -> float:
        return float(np.median(np.concatenate([peers.length for peers in self.groups], axis=1)))


class Windows:
    """Slides over the surveyed steps."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._steps: deque[Step] = deque(maxlen=WINDOW)

    def add(self, steps: list[Step], surveys: Surveys, label: Callable[[Step], int]) -> Iterator[Work]:
        for index, step in enumerate(steps):
            if step.number >= WARM_UP:
                self._steps.append(step)
            behind = len(steps) - 1 - index
            enough = len(self._steps) >= (WINDOW if behind else _LEAST_WINDOW)
            if enough and behind % _STRIDE == 0 and (groups := self._groups(surveys)):
                logged = self._roster.last_step
                numbers, labels = [each.number for each in self._steps], list(map(label, self._steps))
                yield Work(groups, step.number if logged is None else logged, numbers, labels)

    def _groups(self, surveys: Surveys) -> list[Peers]:
        steps, ranks, stages = self._steps, self._roster.ranks, surveys.stages
        host = np.stack([step.host for step in steps])
        length, collecting = np.stack([s.length for s in steps]), np.stack([s.collecting for s in steps])
        none = np.zeros(len(ranks), np.float32)
        names = dict.fromkeys(name for step in steps for name in step.own)
        own = {name: np.stack([step.own.get(name, none) for step in steps]) for name in names}
        timed = np.ascontiguousarray(np.array([(t != 0).mean(axis=0) >= _USUALLY for t in own.values()]).T)
        alike: dict[tuple[int | None, object], list[int]] = defaultdict(list)
        for rank in np.flatnonzero(np.isfinite(length).mean(axis=0) >= _USUALLY).tolist():
            # Without a model to go by, ranks are alike if they time the same blocks.
            sign = None if rank in stages else ranks[rank].heartbeat.model or bytes(timed[rank])
            alike[stages.get(rank), sign].append(rank)
        groups = []
        for (stage, _), members in alike.items():
            lengths = _filled(length[:, members])
            parts = {name: _known(times[:, members], length[:, members]) for name, times in own.items()}
            known = {name: times for name, times in parts.items() if times is not None}
            work = np.clip(sum(known.values(), np.zeros_like(lengths)), 0, lengths)
            code = [surveys.code.get(rank, []) for rank in members]
            outside = _filled(collecting[:, members]), _filled(host[:, members])
            groups.append(Peers(members, stage, known, work, lengths, *outside, code))
        return groups


def _known(times: Table, length: Table) -> Table | None:
    """In a step where the part may hide waiting on one rank, it counts on none."""
    hidden: Table = np.isnan(times).sum(axis=1) > 0
    if hidden.mean() > 1 - _USUALLY:
        return None
    times = _filled(np.where(np.isfinite(length) & ~hidden[:, None], times, np.nan))
    times[hidden] = np.median(times)
    return times


def _filled(times: Table) -> Table:
    """A step that a rank did not report counts as its fastest, so that it is no evidence against it."""
    missing = ~np.isfinite(times)
    return np.where(missing, np.where(missing, np.inf, times).min(axis=0), times) if missing.any() else times


def place_of(part: str) -> str:
    """Words for a part of the step."""
    if part == "other" or part.startswith(keys.GAP):
        following = part.removeprefix("other").removeprefix(":")
        following = {"optimizer": "the optimizer", "step": "the step"}.get(following, following)
        return "time outside the timed phases" + (f", before {following}," if following else "")
    return "own work" if part == "step" else f"{part} phase"


def phase_of(part: str) -> str | None:
    return "other" if part.startswith(keys.GAP) else None if part in ("", "step") else part


def by_function(code: list[Code], *, with_data: bool = True) -> dict[Place, float]:
    """Milliseconds a step."""
    found: dict[Place, float] = defaultdict(float)
    for each in code:
        if with_data or each.part != "data":
            found[each.place] += 1000 * each.seconds
    return found


def blame_collector(excess: float, collecting: float) -> str:
    """A sentence, if the collector's pauses make up half of an excess."""
    if collecting < excess / 2:
        return ""
    return (
        f"Python's garbage collector causes {min(collecting, excess):,.0f} ms of that. Call gc.freeze() after "
        "setting up, or gc.disable() and then gc.collect() at the same steps on all ranks."
    )
