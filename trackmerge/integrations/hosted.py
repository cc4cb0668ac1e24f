"""A tracker whose life follows a framework's.

The framework says when a stretch of work begins and ends: a `fit`, a `test`, a `train`. The tracker closes
at each end, and opens again when there is more to log.
"""

from __future__ import annotations

import logging
import os
import weakref
from typing import Any

from trackmerge.records import Config, Outcome
from trackmerge.tracker import Identity, Target, Tracker, current_identity, unboxed

logger = logging.getLogger(__name__)

# Between stretches often only rank 0 logs, and then the other ranks never connect.
_WAIT_BETWEEN_STRETCHES = 5.0


class HostedTracker(Tracker):
    def __init__(self, config: Config, name: str | None = None, token: str | None = None) -> None:
        super().__init__(self._open_targets, config, name, token)
        self._pid = os.getpid()
        self._rounds = 0  # Hubs that all ranks have used. The ranks find the next one by this number.
        self._running = self._paused = self._has_run = self._warned_of_step = False
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    def _open_targets(self) -> list[Target]:
        """Runs on rank 0, each time that the tracker binds."""
        raise NotImplementedError

    def _can_bind(self) -> bool:
        """Until it can, what is given to `log` waits in the buffer."""
        return True

    def _begin(self, who: Identity) -> None:
        if self._state == "inert" and os.getpid() != self._pid:
            # A launcher that had logged already has forked this rank.
            Tracker.__init__(self, self._open_targets, self._config, self._name, self._token)
        if self._binding and self._binding.who != who:
            self._end("finished")
        self._running = self._paused = self._has_run = True
        self._absent_wait = None
        self._bind(who)

    def _end(self, outcome: Outcome) -> None:
        was_open = self._state == "open"
        if self._binding or self._watcher:
            self._shut(outcome)
        self._running, self._paused = False, self._paused or was_open

    def _time(self, model: Any) -> None:
        """Times the model's phases whenever the tracker is bound, unless that is switched off."""
        if self._config.instrument and not self._config.disabled and model not in self._models:
            self._models.add(model)
            if self._binding and self._state == "open":
                self.instrument(model)

    def _merges(self) -> bool:
        """Whether the framework's values are merged. If not, they take the way that they had without us."""
        if self._config.disabled:
            return False
        if self._binding and self._binding.who.world_size == 1 and not self._running:
            who = current_identity()
            if who and who.world_size > 1:
                self._end("finished")  # This process logged alone, and has launched the other ranks since.
        self._bind()
        return self._state == "open" and self._binding is not None

    def _can_place(self, step: Any) -> bool:
        """Points have whole steps, but the frameworks' own loggers also take a fraction of an epoch."""
        number = unboxed(step)
        if not isinstance(number, float) or number.is_integer():
            return True
        if not (self._warned_of_step or self._config.disabled):
            self._warned_of_step = True
            logger.warning(
                "trackmerge: step %r is no whole number, so such calls are not merged, and count on rank 0 only.",
                number,
            )
        return False

    def _bind(self, who: Identity | None = None, training_thread: int | None = None) -> None:
        if self._paused:
            self._paused = False
            self._reopen()
        if self._binding is None and (who or self._can_bind()):
            self._generation = self._rounds
            self._absent_wait = _WAIT_BETWEEN_STRETCHES if self._rounds and not self._running else None
            super()._bind(who, training_thread)
            if self._binding is not None:
                for model in list(self._models):
                    self.instrument(model)

    def _close(self, outcome: Outcome, at_exit: bool) -> None:
        try:
            super()._close(outcome, at_exit)
        finally:
            # A hub between stretches may have served rank 0 alone, so counting it would part the ranks.
            between = self._has_run and not self._running
            if self._binding and self._binding.who.world_size > 1 and not between:
                self._rounds += 1

    def _bind_and_record(self, *call: Any) -> None:
        self._bind()
        if self._binding is None and self._state == "open":
            self._recorder.record(*call)
        else:
            self._record(*call)

    def _drop(self, *call: Any) -> None:
        if self._paused:
            self._bind_and_record(*call)
        else:
            super()._drop(*call)
