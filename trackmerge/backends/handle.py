"""The part of a backend that stays in rank 0, beside the user's own object."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from trackmerge.backends.writer import Writer
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome, SeriesRow
from trackmerge.model.run_calls import CallQueue, Order, Queued


class Ending(NamedTuple):
    """How a tracker is closing."""

    outcome: Outcome
    reachable: bool = True  # The hub has just ended the run, so the tracker answers.
    at_exit: bool = False  # The exit hook of the tracker's own library runs next.
    dying: bool = False  # A signal ends the process next, and no exit hook runs.


class RunHandle:
    """The user's object in rank 0. With a `writer`, its rows are written inside rank 0, and otherwise by the hub."""

    has_exit_hook = False  # Its library stores the last rows when the interpreter exits.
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

    def pass_later(self, key: str, value: Any, step: int | None, *, implied: int) -> Callable[[], None]:
        """Gives what another thread calls to log it. Without a `step`, the key has got to the `implied` one."""
        return functools.partial(self.pass_through, key, value, implied)

    def log_directly(self, rows: list[SeriesRow], step: int | None) -> None:
        """Logs numbers when trackmerge is disabled. `step` is the one that the user gave."""
        if writer := self.local_writer():
            writer.write(rows)

    def release(self, ending: Ending) -> None:
        """Saves the object, and ends its run if we own it. It must not wait for a tracker that is not reachable."""


class FrameworkCall(NamedTuple):
    """A framework's call on its logger, whose numbers are merged and so do not reach the run from here."""

    has_step: bool  # Otherwise the step at which its numbers merge is not the framework's own.
    has_more: bool  # More of its values follow, merged or through the logger.
    options: Mapping[str, Any] | None = None  # Further arguments, by the backend's kind.


class CallFollower(Protocol):
    """Queues rank 0's calls on a run that counts its own steps, as W&B's does. Other trackers need none."""

    def watch(self, on_finish: Callable[[Outcome], None]) -> None:
        """Calls `on_finish` before the user ends the run for good."""

    def begin_queueing(self, queue: CallQueue, drain: Callable[[], None]) -> Order:
        """From now on the user's calls go into the queue. `drain` delivers them, if the run is wrapped again."""

    def queue_log(
        self, time: float, step: int | None, framework: FrameworkCall | None, *, has_numbers: bool
    ) -> Queued | None:
        """Gives a merged call its turn. It runs in `Tracker.log`, so it must do no I/O."""

    def end_queueing(self) -> None:
        """Sends the run those of the user's own calls that the hub has not written. Later ones go straight there."""

    def tend(self) -> None:
        """Called a few times a second off the training thread, and before each delivery that is waited for."""

    def writer_through(self, log: Callable[[dict[str, float], int], object]) -> Writer:
        """A writer in rank 0 that hands values and their step to a logger of the user's, which writes to the run."""


def is_media(value: object) -> bool:
    """Text, a tracker's media, a picture, or a list of those and of numbers. None of it can be merged."""
    if isinstance(value, list | tuple):
        return all(item is None or isinstance(item, numbers.Real) or is_media(item) for item in value)
    return isinstance(value, str) or type(value).__module__.startswith(("wandb.", "mlflow.", "PIL."))
