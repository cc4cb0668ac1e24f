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
from trackmerge.timing.blocks import Blocks
from trackmerge.timing.step_aligner import Iteration
from trackmerge.timing.survey import Snapshot, compose

_STEPS = 48
_LEAST_STRIDE = 16
_EARLY = (16, 32, 64, 128, 256)
_BUDGET = 0.002  # Of the job's time.


class Surveyor:
    """Strides are powers of two, so ranks that choose different ones still meet at the longest."""

    def __init__(self, context: RankContext, blocks: Blocks, world_size: int) -> None:
        self._context, self._blocks, self._facts, self._world_size = (
            context,
            blocks,
            context.facts,
            world_size,
        )
        self._reads_record = world_size > 1 and "waiting" not in context.config.disabled_checks
        self._steps: deque[list[Iteration]] = deque(maxlen=_STEPS)
        self._groups: dict[str, collectives.Group] = {}
        self._cost, self._on_nccl = 0.0, False

    def add(self, iteration: Iteration, ask_device: bool) -> None:
        steps = self._steps
        if steps and steps[-1][0].counted != iteration.counted:
            steps.clear()
        if steps and steps[-1][0].number == iteration.number:
            steps[-1] += [iteration] if len(steps[-1]) < _STEPS else []
            return
        number = iteration.number
        if number % _LEAST_STRIDE == 1 and self._world_size > 1:
            self._note_groups()
        if steps and number % _LEAST_STRIDE == 0 and (number in _EARLY or number % self._stride() == 0):
            self.survey(ask_device)
        steps.append([iteration])

    def survey(self, ask_device: bool) -> None:
        dumps, clock = [], self._context.clock
        api = cuda.started()
        if not self._steps or (api and ask_device and _is_capturing(api)):
            return
        if self._reads_record:
            with self._blocks.aside() if ask_device else contextlib.nullcontext():
                began = time.thread_time()
                dumps = collectives.dump(ask_device=ask_device)
                self._cost = time.thread_time() - began
        self._note_groups()
        snapshot = Snapshot(
            [list(step) for step in self._steps],
            dumps,
            dict(self._groups),
            clock.wall() - clock.precise(),
            self._facts.stage,
            self._world_size,
            self._on_nccl,
        )
        self._context.reports.survey.append(functools.partial(compose, snapshot, self._blocks.timeline))

    def _note_groups(self) -> None:
        """They may be destroyed before the tracker closes."""
        self._groups |= collectives.groups()
        self._on_nccl = self._on_nccl or bool(nccl.timeouts())

    def _stride(self) -> int:
        first, last = self._steps[0][0], self._steps[-1][0]
        seconds = (last.began - first.began) / max(last.number - first.number, 1)
        stride = _LEAST_STRIDE
        while stride * max(seconds, 1e-4) * _BUDGET < self._cost:
            stride *= 2
        return stride


def _is_capturing(api: Any) -> bool:
    try:
        return bool(api.is_current_stream_capturing())
    except RuntimeError:  # A kernel has failed.
        return True
