"""How trackmerge's messages reach the user, and why a stderr that is closed, full or blocked does no harm."""

from __future__ import annotations

import atexit
import contextlib
import io
import logging
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import Any

from trackmerge.model.redaction import brief

logger = logging.getLogger("trackmerge")

_PATIENCE = 0.3  # For a stderr that takes nothing.
_LONGEST_DRAIN = 5.0
_MAX_WAITING = 1_000


class Once:
    """Warns once for each topic, and about no more than `limit` topics. A message is its own topic by default."""

    def __init__(self, limit: int = 100) -> None:
        self._limit = limit
        self._topics: set[Hashable] = set()

    def __contains__(self, topic: Hashable) -> bool:
        return topic in self._topics

    def warn(
        self, message: str, *values: object, topic: Hashable = None, level: int = logging.WARNING
    ) -> None:
        topic = message if topic is None else topic
        if topic not in self._topics and len(self._topics) < self._limit:
            self._topics.add(topic)
            logger.log(level, f"trackmerge: {message}", *values)


class FailOpen:
    """A context manager around work that must never stop the logging, such as a diagnosis or a timer.

    An error inside it is swallowed, and the first one is reported. `what` names the work in that warning.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._warned:
            self._warned = True
            logger.warning(
                "trackmerge: %s has failed (%s), so its results may be incomplete. Training continues, and "
                "logged values are not affected.",
                self._what,
                brief(error),
            )
        return True


class _LastResort(logging.Handler):
    """Like logging's own, it prints where the user has set up no handler. But it skips what stderr cannot take."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._blocked = False

    def emit(self, record: logging.LogRecord) -> None:
        if logging.lastResort is None or self._has_company(logging.getLogger(record.name)):
            return
        stream = sys.__stderr__
        if stream is not None and stream is sys.stderr:
            self._blocked = not _stderr_takes(0 if self._blocked else _PATIENCE)
            if self._blocked:
                return
            if "write" not in vars(stream):  # W&B replaces it, to copy the console into the run.
                encoding = getattr(stream, "encoding", "utf-8")
                # Text that failed would stay in the stream's buffer, and turn the exit code into 120.
                with contextlib.suppress(OSError):
                    os.write(2, f"{self.format(record)}\n".encode(encoding, "backslashreplace"))
                return
        with contextlib.suppress(ValueError):  # The stream is closed.
            logging.lastResort.handle(record)

    def _has_company(self, source: logging.Logger | None) -> bool:
        while source:
            if any(handler is not self for handler in source.handlers):
                return True
            source = source.parent if source.propagate else None
        return False


class _BackgroundStderr(io.RawIOBase):
    """A thread does the writing, so that no other waits for it. What finds the queue full is dropped."""

    def __init__(self) -> None:
        self._waiting: deque[bytes] = deque()
        self._count = threading.Semaphore(0)
        threading.Thread(target=self._run, name="trackmerge-stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(bytes(data))
            self._count.release()
        return len(data)

    def drain(self) -> None:
        deadline = time.monotonic() + _LONGEST_DRAIN
        while self._waiting and time.monotonic() < deadline and _stderr_takes(_PATIENCE):
            time.sleep(0.002)

    def _run(self) -> None:
        while self._count.acquire():
            data = self._waiting[0]
            with contextlib.suppress(OSError):
                while data and _stderr_takes(None):
                    data = data[os.write(2, data) :]
            self._waiting.popleft()


def _stderr_takes(timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(2, select.POLLOUT)
    ready = poller.poll(None if timeout is None else timeout * 1000)
    return any(not events & (select.POLLERR | select.POLLHUP) for _, events in ready)


_background: _BackgroundStderr | None = None
logger.addHandler(_LastResort())


def log_to_stderr(level: int = logging.INFO) -> None:
    """For processes that are ours alone. From now on no write to `sys.stderr` waits or fails, whoever makes it."""
    global _background
    _background = _BackgroundStderr()
    encoding = getattr(sys.stderr, "encoding", "utf-8")
    sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(_background), encoding, "backslashreplace", line_buffering=True
    )
    atexit.register(drain_stderr)
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(level)
    logger.propagate = False
    logging.raiseExceptions = False


def drain_stderr() -> None:
    """Before such a process exits."""
    if _background:
        _background.drain()
