"""What waits in a rank's buffer, between the training thread and the sender."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import msgspec

from trackmerge.model.records import Key
from trackmerge.model.run_calls import Queued
from trackmerge.rank.staging import Copy


class Counted(NamedTuple):
    """An iteration's number, which all ranks agree on, and the user's step for it if this rank knows it."""

    iteration: int
    step: int | None


class Layout:
    """The keys of a call, checked once. `series` caches the aggregator's state for each, as of its `version`."""

    __slots__ = ("batches", "keys", "names", "plain", "series", "version")

    def __init__(self, keys: list[Key], batches: int = 0) -> None:
        self.keys, self.names = keys, tuple(key.name for key in keys)
        # A step's batches, if the values are one batch's and not all since the last call.
        self.batches = batches
        self.plain = True  # The last call had only Python numbers.
        self.version: object = None
        self.series: list[Any] = []

    @property
    def first_name(self) -> str:
        return self.names[0] if self.names else ""


class Call(msgspec.Struct, gc=False):
    """One call of `log`, or one iteration's times."""

    time: float
    step: int | Counted | None
    layout: Layout
    values: tuple[Any, ...]
    weight: Any = 1.0
    whole: bool = False  # The values have been reduced over time already, so the call is one point.
    copies: list[Copy] | None = None  # Its values cannot be read until these have come from the device.
    origin: Any = None  # What a framework's adapter has to tell the recorder's listeners.
    queued: tuple[Queued, ...] = ()  # It waits in these queues too, until its points are known.


class Signal(enum.Enum):
    """News for the aggregator, which takes effect in order with the calls."""

    FLUSH = enum.auto()
    RATE_FROM_TIMERS = enum.auto()  # They count the optimizer's steps, and so give the step rate.
    RATE_FROM_LOGS = enum.auto()
