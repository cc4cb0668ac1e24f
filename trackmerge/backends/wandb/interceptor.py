"""Stands between the user's run object and W&B's service, from the first `wrap` until the run ends.

Every call leads through here: `run.log`, `wandb.log`, `watch`, and references to them that were taken earlier. While a
tracker is open, each call is put into that tracker's queue as W&B has encoded it. Otherwise it goes straight on.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trackmerge.backends.wandb import channel, earlier, summary
from trackmerge.backends.wandb.definitions import Definition, Definitions
from trackmerge.model import keys
from trackmerge.model.notices import Once
from trackmerge.model.run_calls import CallQueue, Order, Queued, RunCall

_PATIENCE = 1.0
_ATTRIBUTE = "trackmerge_interceptor"
_MAX_KNOWN_KEYS = 5_000

# Takes a `run.log` and its encoded record, in place of the queue.
Catcher = Callable[[channel.Log, bytes], None]


class _Thread(threading.local):
    """What becomes of the calls on the run that this thread is making."""

    unobserved = False
    catcher: Catcher | None = None


class Interceptor:
    """Making one raises `AttributeError` if W&B's calls do not pass where they are expected to."""

    def __init__(self, run: Any, folder: str, axis: str) -> None:
        self.definitions, self.version = Definitions(), 0
        self.channel = channel.Channel(run)
        self._run, self._pid = run, os.getpid()
        self._thread, self._once = _Thread(), Once()
        # It guards what follows, and is never held during I/O, so that `Tracker.log` can take it.
        self._lock = threading.RLock()
        self._queue: CallQueue | None = None
        self._drain: Callable[[], None] = lambda: None
        self._axis, self._counter = "", 0
        self._straight_calls = 0
        self._keeps_counting = False  # With no queue too, since W&B's own `run.step` would be wrong.
        self.channel.divert(self._take, self._step)
        self._try_out()
        self.channel.amend_summary(self._read_summary)
        self._learn_definitions(folder, axis)

    @classmethod
    def of(cls, run: Any, folder: str, axis: str) -> Interceptor:
        """A run has one, however often it is wrapped."""
        holder = channel.Channel(run).interface
        if (found := getattr(holder, _ATTRIBUTE, None)) is None or found._pid != os.getpid():
            setattr(holder, _ATTRIBUTE, found := cls(run, folder, axis))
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
    def catching(self, catcher: Catcher) -> Iterator[None]:
        """This thread's `run.log` calls go to `catcher`, and no further."""
        before, self._thread.catcher = self._thread.catcher, catcher
        try:
            yield
        finally:
            self._thread.catcher = before

    def begin(self, queue: CallQueue, axis: str, drain: Callable[[], None]) -> Order:
        """A tracker that had the run before delivers what it has, and then stands back."""
        if (former := self._queue) is not None:
            if former.has_unwritten:
                self._drain()
            self.end(former)
        while True:
            with self._lock:
                counted = self._straight_calls
            order = read_order(self._run, axis)
            with self._lock:
                if self._straight_calls == counted:  # Otherwise another thread has logged meanwhile.
                    self._counter = order.counter
                    self._queue, self._axis, self._drain = queue, axis, drain
                    self._keeps_counting = not channel.asks_service(self._run)
                    return order

    def put(self, queue: CallQueue, call: RunCall) -> Queued | None:
        """Gives a call its turn, and counts it as W&B would. None means that this queue is no longer in use."""
        with self._lock:
            if queue is not self._queue:
                return None
            queued = Queued(call, self._count(call), ready=False)
            queue.put(queued)
            return queued

    def end(self, queue: CallQueue) -> None:
        """Sends the user's own calls that the hub has not written. Calls that come meanwhile follow them."""
        counter = None
        if queue.has_unwritten:
            queue.on_bypass()
        while queue is self._queue:
            with _at_most(self._lock):
                if not (left := queue.withdraw()):
                    self._queue, self._drain = None, lambda: None
                    return
            if counter is None:
                with self.unobserved():
                    counter = channel.counter_of(self._run)
                    counter = min(counter, self._run.summary.get(keys.NEXT_STEP, counter))
            for queued in left:
                counter = self._send_straight(queued, counter)

    def _send_straight(self, queued: Queued, counter: int) -> int:
        """Returns W&B's counter after it. The merged calls are left out, so each call is told its row."""
        call, row = queued.call, queued.row
        is_behind = call.step is not None and call.step < row
        if not call.payload or (row < counter and call.serial and not is_behind):
            return counter  # The hub has written it, and had no time to say so.
        if call.kind == "other" or is_behind:
            self.channel.send(call.payload)
            return counter
        self.channel.send(call.payload, row if row > counter else None, call.commits)
        return max(row, counter) + call.commits

    def _count(self, call: RunCall) -> int:
        """Returns the number of the row that is open once the call has been made."""
        if call.kind == "other" or (call.step is not None and call.step < self._counter):
            return self._counter
        row = self._counter if call.step is None else call.step
        self._counter = row + call.commits
        return row

    def _step(self) -> int | None:
        counts = self._queue is not None or self._keeps_counting
        return self._counter if counts and not self._thread.unobserved and os.getpid() == self._pid else None

    def _take(self, call: channel.Call, record: Any) -> bool:
        """Says whether the call has been dealt with. Otherwise it goes on to W&B."""
        if os.getpid() != self._pid:
            return False
        if self._thread.catcher and isinstance(call, channel.Log):
            self._thread.catcher(call, record.SerializeToString())
            return True
        if self._thread.unobserved:
            return False
        if isinstance(call, channel.Define):
            self.definitions.define(call.name, call.definition, overwrite=call.overwrite)
            self.version += 1
        own = self._own_call(call) if isinstance(call, channel.Log) else RunCall("other", time.time())
        payload, names = (
            record.SerializeToString(),
            tuple(call.names()) if isinstance(call, channel.Log) else (),
        )
        with self._lock:
            if (queue := self._queue) is None or (queued := self.put(queue, own)) is None:
                self._straight_calls += 1
                self._count(own)
                return False
            if own.kind == "log" and not self._axis:
                own.at = queued.row if own.step is None else own.step
            queue.fill(queued, payload, names)
        return True

    def _own_call(self, call: channel.Log) -> RunCall:
        own = RunCall("log", time.time(), call.step, call.commit)
        values = call.values((self._axis, "_timestamp"))
        if type(step := values.get(self._axis)) is int and abs(step) < 2**62:
            own.at = step
        if (
            isinstance(stamp := values.get("_timestamp"), int | float)
            and 0 < stamp < 1e12
            and abs(stamp - own.time) > 1
        ):
            own.stamp = float(stamp)
        return own

    def _read_summary(self, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """No read waits for the queue, so the user's own calls that are in it are applied to what is read."""
        queue, counter = self._queue, self._step()
        if queue is None or counter is None:
            return read()
        done = [
            each.call.payload
            for each in queue.unwritten()
            if each.call.payload and (each.call.kind == "other" or each.row < counter)
        ]
        return summary.amended(read(), map(channel.decode, done), self.definitions)

    def _try_out(self) -> None:
        """An empty call that commits nothing, which is caught before it reaches W&B."""
        caught: list[channel.Log] = []
        with self.catching(lambda call, payload: caught.append(call)):
            self._run.log({}, commit=False)
        if [(call.step, call.commit) for call in caught] != [(None, False)] or not channel.has_stats():
            raise AttributeError("run.log takes another way to its service")

    def _learn_definitions(self, folder: str, axis: str) -> None:
        if self.channel.may_have_definitions and not earlier.read_definitions(
            self.channel, folder, self.definitions
        ):
            if axis:  # As the frameworks do.
                self.definitions.define("*", Definition(axis, sync=True), overwrite=False)
            else:
                self._once.warn(
                    "W&B's file for this run cannot be read, so the ranks/ series of a key may not get an axis that "
                    "was given to define_metric before wrap. Define it again after wrap."
                )


def read_order(run: Any, axis: str) -> Order:
    """Where the run stands."""
    first = channel.counter_of(run)
    if not (channel.asks_service(run) or run.settings.mode == "shared"):
        first = max(first, run.step)
    if not first:
        return Order(axis)
    stored = run.summary._as_dict() if hasattr(run.summary, "_as_dict") else {}
    own = [name for name in stored if not (name.startswith("_") or keys.could_be_ours(name))]
    known = tuple(name for name in own if keys.own_axis(name) not in stored)[:_MAX_KNOWN_KEYS]
    next_step = stored.get(keys.NEXT_STEP)
    return Order(
        axis, first, min(int(next_step), first) if isinstance(next_step, int | float) else None, known
    )


@contextlib.contextmanager
def _at_most(lock: threading.RLock) -> Iterator[None]:
    """After SIGTERM the main thread may stand still for good, with the lock in hand."""
    taken = lock.acquire(timeout=_PATIENCE)
    try:
        yield
    finally:
        if taken:
            lock.release()
