"""Passes text and media from rank 0 to the runs that take them, off the training thread."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from trackmerge.backends.handle import RunHandle, is_media
from trackmerge.model.frames import Remarks
from trackmerge.model.notices import Once

logger = logging.getLogger(__name__)

_MAX_WAITING = 1_000
_MAX_REMARKS = 100


class _Item(NamedTuple):
    """One text or picture, for one run."""

    key: str
    send: Callable[[], None]


class _Worker:
    """Sends one run's items in their order. They are not in the journal, so one that fails is not tried again."""

    def __init__(self, fail: Callable[[str, str], None]) -> None:
        self.queue: queue.Queue[_Item | threading.Event | None] = queue.Queue()
        self._fail = fail
        self._thread = threading.Thread(target=self._run, name="trackmerge-media", daemon=True)

    def put(self, item: _Item) -> None:
        if self._thread.ident is None:
            with contextlib.suppress(RuntimeError):  # With no thread to spare, it waits for the next call.
                self._thread.start()
        self.queue.put(item)

    def drain(self, deadline: float) -> None:
        if self._thread.is_alive():
            self.queue.put(reached := threading.Event())
            if not reached.wait(max(deadline - time.monotonic(), 0)):
                logger.warning("trackmerge: %d texts or media were not sent in time.", self.queue.qsize())

    def _run(self) -> None:
        while (item := self.queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                item.send()
            except Exception as error:
                self._fail(item.key, repr(error))


class MediaQueue:
    """Each run has a thread of its own, so that a slow one holds up no other."""

    def __init__(self, handles: list[RunHandle], remarks: Remarks) -> None:
        self._workers = {handle: _Worker(self._fail) for handle in handles}
        self._remarks = remarks
        self._steps: dict[str, int] = {}
        self._once = Once()

    def offer(self, key: str, value: Any, step: int | None) -> bool:
        # A number in a string is a mistake, so its absence from the other ranks is worth a warning.
        if is_media(value) and not _spells_number(value):
            _remark(self._remarks, key)
        takers = [handle for handle in self._workers if handle.takes(value)]
        if not takers:
            return False
        implied = self._steps[key] = self._steps.get(key, -1) + 1 if step is None else step
        for handle in takers:
            if (worker := self._workers[handle]).queue.qsize() < _MAX_WAITING:
                worker.put(_Item(key, handle.pass_later(key, _snapshot(value), step, implied=implied)))
            else:
                self._fail(key, f"{_MAX_WAITING:,} others are waiting")
        return True

    def drain(self, timeout: float, *, queued_only: bool = False) -> None:
        """With `queued_only` it waits just for the runs whose media travel with rank 0's frames."""
        deadline = time.monotonic() + timeout
        for handle, worker in self._workers.items():
            if handle.follower or not queued_only:
                worker.drain(deadline)

    def close(self, timeout: float) -> None:
        self.drain(timeout)
        for worker in self._workers.values():
            worker.queue.put(None)

    def _fail(self, key: str, reason: str) -> None:
        self._once.warn("the text or media %r was not sent (%s).", key, reason, topic=key)


def leave_to_rank_zero(remarks: Remarks, key: str, value: Any, step: int | None) -> bool:
    """On the other ranks. The hub warns, unless rank 0 logs that key too."""
    if media := is_media(value):
        _remark(remarks, key)
    return media


def _remark(remarks: Remarks, key: str) -> None:
    if key not in remarks.media and len(remarks.media) < _MAX_REMARKS:
        remarks.media.append(key)


def _spells_number(value: object) -> bool:
    try:
        return isinstance(value, str) and float(value) is not None
    except ValueError:
        return False


def _snapshot(value: Any) -> Any:
    """The user may change it before it is sent."""
    if isinstance(value, list | tuple):
        return [_snapshot(item) for item in value]
    return value.copy() if type(value).__module__.startswith("PIL.") else value
