"""Tells the user about values that a rank could not hand to the hub, and why."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from trackmerge.model.notices import Once
from trackmerge.rank.link import HubLink

_RECENTLY = 3.0


class _Trouble(NamedTuple):
    """`problem` completes "rank 3 ..."."""

    problem: str
    advice: str


class Losses:
    """There is at most one warning while the job runs, and one total at the end."""

    def __init__(self, rank: int, link: HubLink) -> None:
        self._rank, self._link = rank, link
        self._count = 0
        self._answered = -math.inf
        self._once = Once()

    def answered(self) -> None:
        self._answered = time.monotonic()

    def unreachable(self) -> None:
        if self._rank:
            message = "rank %d %s. Training continues, and its values wait in memory. %s"
            self._once.warn(message, self._rank, *self._trouble(), topic="early")

    def too_late(self, count: int, *, closing: bool) -> None:
        self._count += count
        if self._count and not closing:
            message = "rank 0 has closed, so what rank %d logs from now on is dropped."
            self._once.warn(message, self._rank, topic="early")

    def total(self, more: int) -> None:
        if count := self._count + more:
            problem, advice = self._trouble()
            advice = "" if "early" in self._once else advice
            self._once.warn(
                "%s values of rank %d are lost: it %s. %s", f"{count:,}", self._rank, problem, advice
            )

    def _trouble(self) -> _Trouble:
        if self._link.ended and self._rank:
            return _Trouble(
                "had not sent them when rank 0 closed", "Raise TRACKMERGE_CLOSE_TIMEOUT to make rank 0 wait."
            )
        if self._link.ended or time.monotonic() - self._answered < _RECENTLY:
            return _Trouble(
                "could not send them all within the close timeout", "Raise TRACKMERGE_CLOSE_TIMEOUT."
            )
        if self._link.found or not self._rank:  # Its address has worked, or needs no network.
            return _Trouble(
                f"gets no answer from the hub at {self._link.endpoint}",
                "The hub is stopped, overloaded or gone"
                + (", or the network has failed." if self._rank else "."),
            )
        if self._link.endpoint is None:
            return _Trouble(
                "has not learnt where the hub is", "Check that rank 0 calls wrap as often as the others do."
            )
        return _Trouble(
            f"cannot reach the hub at {self._link.endpoint}",
            "Check that rank 0 is running and that this port is open between the nodes. "
            "TRACKMERGE_HUB_HOST and TRACKMERGE_HUB_PORT choose another address.",
        )
