"""Stands between the user's run object and W&B's service, from the first `wrap` until the run ends.

Every door leads through here: `run.log`, `wandb.log`, `watch`, and references to them that were taken earlier.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from trackmerge.backends.wandb import channel, earlier
from trackmerge.backends.wandb.definitions import Definition
from trackmerge.backends.wandb.entries import Entry
from trackmerge.backends.wandb.shadow import Define, Shadow
from trackmerge.model import keys
from trackmerge.model.notices import Once

NEXT_STEP = "trackmerge/next_step"  # In the summary, for a later attempt: where the counter stood.
_STORE_INTERVAL = 1.0
_PATIENCE = 1.0
_ATTRIBUTE = "trackmerge_interceptor"


class _Thread(threading.local):
    """What the calls on the run that this thread is making are."""

    unobserved = False
    relaying = False
    step: int | None = None


class Interceptor:
    """`lock` guards the shadow, and is never held during I/O, so that `Tracker.log` can take it."""

    def __init__(self, run: Any, axis: str, folder: str) -> None:
        self.shadow, self.lock = Shadow(axis), threading.RLock()
        self._run, self._channel, self._pid = run, channel.Channel(run), os.getpid()
        self._sending = threading.RLock()
        self._thread, self._once = _Thread(), Once()
        self._stored_step, self._stored_at = 0, 0.0
        self._exiting = False
        self._catch_up(folder)
        self._channel.divert(self._take, lambda: self.shadow.counter)
        # W&B commits the pending row when the process ends, and now we hold it.
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=99)

    @classmethod
    def of(cls, run: Any, axis: str, folder: str) -> Interceptor:
        """A run has one, however often it is wrapped."""
        holder = channel.Channel(run).interface
        if (found := getattr(holder, _ATTRIBUTE, None)) is None or found._pid != os.getpid():
            setattr(holder, _ATTRIBUTE, found := cls(run, axis, folder))
        found.shadow.set_axis(axis)
        return found

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """This thread's calls reach the run as they are."""
        before, self._thread.unobserved = self._thread.unobserved, True
        try:
            yield
        finally:
            self._thread.unobserved = before

    @contextlib.contextmanager
    def relaying(self, step: int | None = None) -> Iterator[None]:
        self._thread.relaying, self._thread.step = True, step
        try:
            yield
        finally:
            self._thread.relaying = False

    def tend(self) -> None:
        self._send()
        if time.monotonic() - self._stored_at > _STORE_INTERVAL:
            self._store_step()

    def restore(self) -> None:
        """Once the hub has written its last row: undoes what those rows did to the user's summary and axes."""
        self._send()
        with _at_most(self.lock):
            self.shadow.define_again()
            last_words = self.shadow.summary_to_restore()
        if last_words:
            self._channel.send_summary(last_words)
        self._send()
        self._store_step()

    def commit(self) -> None:
        with _at_most(self.lock):
            self.shadow.commit()
        self._send()
        self._store_step()

    def _catch_up(self, folder: str) -> None:
        """Learns what has happened to the run so far."""
        run, shadow = self._run, self.shadow
        shadow.counter = shadow.floor = 0 if run.settings.mode == "shared" else run.step
        self._channel.commit_pending()  # At its own step, before a row of ours takes it along.
        # wandb 0.18 leaves `resumed` false.
        if run.resumed or (run.settings.resume and run.step) or self._channel.is_attached:
            summary = run.summary
            if (stored := summary.get(NEXT_STEP)) is not None:
                shadow.counter = shadow.floor = int(stored)
            elif isinstance(last := summary.get(keys.STEP_AXIS), int | float):
                shadow.counter = shadow.floor = int(last) + 1
        self._stored_step = shadow.counter
        if self._channel.may_have_definitions and not earlier.replay(self._channel, folder, shadow):
            if shadow.axis != keys.STEP_AXIS:
                # As the frameworks do.
                shadow.define("*", Definition(shadow.axis, sync=True), overwrite=False)
            else:
                self._once.warn(
                    "W&B's file for this run cannot be read, so a glob that was given to define_metric before wrap "
                    "may not apply. Define it again after wrap."
                )
        Definition(hidden=True).apply(run, keys.STEP_AXIS, overwrite=False)

    def _take(self, call: channel.Call) -> bool:
        """Says whether the call has been dealt with. Otherwise it goes on to W&B."""
        if self._thread.unobserved or os.getpid() != self._pid:
            return False
        if isinstance(call, channel.Log):
            self._log(call)
            return True
        self._send()  # What was committed before this call comes before it.
        with self.lock:
            if isinstance(call, channel.Summarise):
                self.shadow.summarise(call.changes)
                return False
            replaced = self.shadow.define(call.name, call.definition, overwrite=call.overwrite)
        self._send()
        return replaced

    def _log(self, call: channel.Log) -> None:
        with self.lock:
            if self._thread.relaying:
                self.shadow.beside(call.entries, self._thread.step if call.step is None else call.step)
            else:
                self.shadow.own_call(call.entries, call.step, True if self._exiting else call.commit)
        self._send()

    def _send(self) -> None:
        outbox = self.shadow.outbox
        with _at_most(self._sending), self.unobserved():
            while outbox:
                message = outbox.popleft()
                if isinstance(message, Define):
                    message.definition.apply(self._run, message.name, overwrite=True)
                else:
                    self._channel.send_row(message.entries, message.axes)

    def _store_step(self) -> None:
        if (step := self.shadow.counter) != self._stored_step:
            self._stored_step, self._stored_at = step, time.monotonic()
            self._channel.send_summary({NEXT_STEP: Entry(NEXT_STEP, step)})

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not self._exiting and not self._channel.is_finished:
            self._exiting = True
            with contextlib.suppress(Exception):  # The service may be gone, and W&B says so itself.
                self.commit()


@contextlib.contextmanager
def _at_most(lock: threading.RLock) -> Iterator[None]:
    """After SIGTERM the main thread may stand still for good, with the lock in hand."""
    taken = lock.acquire(timeout=_PATIENCE)
    try:
        yield
    finally:
        if taken:
            lock.release()
