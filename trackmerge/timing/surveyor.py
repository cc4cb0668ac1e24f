"""Decides when this rank's latest steps are surveyed for the hub.

Reading torch's record of the collectives stops Python for up to 80 ms. All ranks do it after the same steps, so
that the job pays once, and so rarely that it pays little.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections import deque
from typing import Any

from trackmerge.probes import collectives, cuda, nccl
from trackmerge.rank.context import RankContext
from trackmerge.timing.step import Step
from trackmerge.timing.survey import Lessons, Snapshot, compose
from trackmerge.timing.timeline import Timeline

_STEPS = 48
LEAST_STRIDE = 16
_EARLY = (16, 32, 64, 96, 128, 176, 224, 256)
_BUDGET = 0.0004  # Of the job's time.
_LEAST_COST = 0.004  # Of a survey, which the sender's thread finishes with Python's lock in hand.


class Surveyor:
    """Strides are powers of two, so ranks that choose different ones still meet at the longest."""

    def __init__(self, context: RankContext, timeline: Timeline, world_size: int) -> None:
        self._context, self._timeline, self._world_size = context, timeline, world_size
        self._latest = 0  # The number of the last step, and whether any has been kept since the last survey.
        self._has_news = False
        self._lessons = Lessons()
        self._reads_record = world_size > 1 and "waiting" not in context.config.disabled_checks
        self._steps: deque[list[Step]] = deque(maxlen=_STEPS)
        self._groups: dict[str, collectives.Group] = {}
        self._cost, self._on_nccl = 0.0, False

    def add(self, step: Step, ask_device: bool) -> None:
        steps, number = self._steps, step.number
        if steps and steps[-1][0].counted != step.counted:
            steps.clear()
        if steps and steps[-1][0].number == number:
            if not step.is_split:
                steps.pop()
            elif len(steps[-1]) < _STEPS:
                steps[-1].append(step)
            return
        is_new, self._latest = number != self._latest or not steps, number
        is_due = self._has_news and number % LEAST_STRIDE == 0
        if steps and is_due and (number in _EARLY or number % self._stride() == 0):
            self.survey(ask_device)
        if step.is_split and is_new:
            if number % LEAST_STRIDE == 1 and self._world_size > 1:
                self._note_groups()
            steps.append([step])
            self._has_news = True

    def survey(self, ask_device: bool) -> None:
        dumps, clock = [], self._context.clock
        api = cuda.started()
        if not self._steps or (api and ask_device and _is_capturing(api)):
            return
        self._cost = 0.0
        if self._reads_record and not (self._latest > _EARLY[-1] and self._lessons.record_adds_nothing):
            with self._timeline.aside() if ask_device else contextlib.nullcontext():
                began = time.thread_time()
                dumps = collectives.dump(ask_device=ask_device)
                self._cost = time.thread_time() - began
        self._note_groups()
        self._has_news = False
        snapshot = Snapshot(
            [list(step) for step in self._steps],
            dumps,
            dict(self._groups),
            clock.wall() - clock.precise(),
            self._context.facts.stage,
            self._world_size,
            self._on_nccl,
            self._lessons,
        )
        self._context.reports.survey.append(functools.partial(compose, snapshot))

    def _note_groups(self) -> None:
        """They may be destroyed before the tracker closes."""
        self._groups |= collectives.groups()
        self._on_nccl = self._on_nccl or bool(nccl.timeouts())

    def _stride(self) -> int:
        first, last = self._steps[0][0], self._steps[-1][0]
        seconds = (last.began - first.began) / max(last.number - first.number, 1)
        stride = LEAST_STRIDE
        while stride * max(seconds, 1e-4) * _BUDGET < max(self._cost, _LEAST_COST):
            stride *= 2
        return stride


def _is_capturing(api: Any) -> bool:
    try:
        return bool(api.is_current_stream_capturing())
    except RuntimeError:  # A kernel has failed.
        return True
