"""Finds the first step in which this rank's loss was not finite, however rarely it is logged."""

from __future__ import annotations

import functools
import math
from typing import Any

from trackmerge.model.frames import FirstNonfinite
from trackmerge.rank.context import Reports
from trackmerge.rank.staging import STAGING, Copy, PendingScalar

_BATCH = 64  # Losses on a card are copied together, and at least this often.
_INTERVAL = 1.0


class LossWatch:
    """It never waits for a device. The sender looks at the values once they have come."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._waiting: list[PendingScalar] = []
        self._places: list[FirstNonfinite] = []
        self._copied = 0.0

    def add(self, losses: list[Any], step: int | None, update: int | None) -> None:
        for loss in () if self._reports.has_nonfinite else losses:
            if loss.is_cuda:
                self._waiting.append(PendingScalar(loss.reshape(())))
                self._places.append(FirstNonfinite(step, update))
            elif loss.is_cpu and not math.isfinite(loss):
                self._reports.nonfinite.append(functools.partial(FirstNonfinite, step, update))
                return

    def copy(self, now: float, *, at_once: bool) -> None:
        """Only the training thread may call it."""
        if self._waiting and (at_once or len(self._waiting) >= _BATCH or now - self._copied >= _INTERVAL):
            (waiting, places), self._waiting, self._places, self._copied = (
                (self._waiting, self._places),
                [],
                [],
                now,
            )
            self._reports.nonfinite.append(functools.partial(_first, STAGING.copy(waiting), waiting, places))


def _first(
    copies: list[Copy], waiting: list[PendingScalar], places: list[FirstNonfinite]
) -> FirstNonfinite | bool:
    """False until the values have come, and True if all are finite."""
    if not all(copy.landed() for copy in copies):
        return False
    odd = (place for value, place in zip(waiting, places, strict=True) if not math.isfinite(float(value)))
    return next(odd, True) if copies else True
