"""What a tracker does in a process that cannot spare it the threads or descriptors: it lets training go on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trackmerge.backends.handle import Ending
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome
from trackmerge.model.redaction import brief
from trackmerge.rank.context import RankContext
from trackmerge.rank.identity import Identity
from trackmerge.tracker.opening import OpenedRuns


class CannotStart(Exception):
    """`opened` has the user's runs, if they were opened before that."""

    def __init__(self, reason: str, opened: OpenedRuns | None) -> None:
        super().__init__(reason)
        self.opened = opened


@contextlib.contextmanager
def starting(opened: OpenedRuns | None = None) -> Iterator[None]:
    """For steps that run none of the user's code. A thread that cannot start gives a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise CannotStart(brief(error), opened) from error


class IdleBinding:
    """Calls are checked as usual, and dropped. Rank 0 still opens and ends the user's runs."""

    def __init__(
        self, given: Any, context: RankContext, who: Identity, name: str, failure: CannotStart
    ) -> None:
        self.who = who
        self.record = context.recorder.record
        self.opened = failure.opened or (OpenedRuns(given, context.config, name) if who.rank == 0 else None)
        context.recorder.drop_everything()
        self._once = Once()
        self._once.warn(
            "rank %d cannot start logging (%s). Training continues, but the values of %s are dropped. "
            "Raise the limits on open files and threads: ulimit -n, -u and -v, or the container's.",
            who.rank,
            failure,
            "this rank" if who.rank else "all ranks",
        )

    def flush(self) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def close(self, outcome: Outcome, at_exit: bool, longest_wait: float | None) -> None:
        for handle in self.opened.handles if self.opened else []:
            try:
                handle.release(Ending(outcome, at_exit=at_exit))
            except Exception as error:
                self._once.warn("%s could not be closed: %s", handle.address.label, brief(error))

    def disown(self) -> None:
        pass
