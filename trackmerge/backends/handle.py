"""The part of a backend that stays in rank 0, beside the user's own object."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from trackmerge.backends.writer import Writer
from trackmerge.model.frames import AxisNote
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome, SeriesRow


class Ending(NamedTuple):
    """How a tracker is closing."""

    outcome: Outcome
    reachable: bool = True  # The hub has just ended the run, so the tracker answers.
    at_exit: bool = False  # The exit hook of the tracker's own library runs next.
    dying: bool = False  # A signal ends the process next, and no exit hook runs.


class RunHandle:
    """The user's object in rank 0. With a `writer`, its rows are written inside rank 0, and otherwise by the hub."""

    journal_name = ""  # Names the journal's folder for a run that has no id, so that its attempts share one.
    follower: CallFollower | None = None

    def __init__(self, wrapped: Any, address: Address, writer: Writer | None = None) -> None:
        self.wrapped, self.address, self.writer = wrapped, address, writer

    def credentials(self, *, fresh: bool = False) -> dict[str, str]:
        """What the hub's writer needs to `authorise` itself. Only for `fresh` ones may it wait, and only briefly."""
        return {}

    def local_writer(self) -> Writer | None:
        """A writer that works inside rank 0, even if the hub would usually write."""
        return self.writer

    def takes(self, value: object) -> bool:
        """Whether `pass_through` can log this text or media."""
        return False

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        """Logs text or media, which is not merged."""
        raise NotImplementedError

    def log_directly(self, rows: list[SeriesRow], step: int | None) -> None:
        """Logs numbers when trackmerge is disabled. `step` is the one that the user gave."""
        if writer := self.local_writer():
            writer.write(rows)

    def release(self, ending: Ending) -> None:
        """Saves the object, and ends its run if we own it. It must not wait for a tracker that is not reachable."""


class FrameworkCall(NamedTuple):
    """A framework's call on its logger, whose numbers are merged and so do not reach the run from here."""

    numbers: Mapping[str, Any]
    step: int | None
    has_more: bool  # Its other values go to the logger next.
    options: Mapping[str, Any] | None = None  # Further arguments, by the backend's kind.


class CallFollower(Protocol):
    """Follows rank 0's calls on a run that counts its own steps, as W&B's does. Other trackers need none."""

    def watch(self, on_finish: Callable[[Outcome], None]) -> None:
        """Starts to follow the user's own calls. It calls `on_finish` before the user ends the run for good."""

    def follow_logs(self, correct: Callable[[AxisNote], None]) -> bool:
        """Says whether to call the two `observe` methods. `correct` takes a note that replaces one of theirs."""

    def observe_log(self, names: tuple[str, ...], values: Sequence[Any], step: int | None) -> AxisNote | None:
        """Sees each `Tracker.log` on rank 0, so it must do no I/O.

        The result says where the values lie on the run's x axes, if that is not simply their step.
        """

    def observe_framework(self, call: FrameworkCall) -> AxisNote | None:
        """Like `observe_log`, for a framework's call on its logger."""

    def tend(self) -> None:
        """Called a few times a second off the training thread, and before each delivery that is waited for."""

    def relaying(self) -> AbstractContextManager[None]:
        """While it lasts, this thread's calls on the run carry merged rows, and are not the user's own."""


def is_media(value: object) -> bool:
    """Text, a tracker's media, a picture, or a list of those and of numbers. None of it can be merged."""
    if isinstance(value, list | tuple):
        return all(item is None or isinstance(item, numbers.Real) or is_media(item) for item in value)
    return isinstance(value, str) or type(value).__module__.startswith(("wandb.", "mlflow.", "PIL."))
