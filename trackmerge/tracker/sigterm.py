"""Lets trackers deliver their values when SIGTERM comes. The signal then has the effect that it had without us.

It is handled on a thread, since Python runs no handler while the main thread is blocked in a collective.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
import select
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from trackmerge.wire import resources

_HANDLER_RUNS = 0  # In the pipe, where every other byte is the number of a signal.
_closing_threads: Counter[int] = Counter()


class Effect(enum.Enum):
    """What the signal would have done without trackmerge."""

    FATAL = "It ends the process."
    HANDLED = "The user's handler runs."
    NONE = "A container's first process gets no signal for which it has no handler, but SIGKILL may follow."


@contextlib.contextmanager
def closing() -> Iterator[None]:
    """While this thread closes a tracker, a signal handler that interrupts it must not wait for that."""
    keep_closing()
    try:
        yield
    finally:
        _closing_threads[threading.get_ident()] -= 1


def keep_closing() -> None:
    """Like `closing`, for the rest of this thread's life."""
    _closing_threads[threading.get_ident()] += 1


def forget_threads() -> None:
    """In a forked child."""
    _closing_threads.clear()


class SigtermWatcher:
    """Calls `respond` for each SIGTERM, before the user's handler. Signals that come meanwhile share that call.

    Python runs a handler only when the main thread is back in Python code, and a rank that is blocked in a
    collective never is. So a thread learns of the signal through the wakeup descriptor, and does the work.
    """

    def __init__(self, respond: Callable[[Effect], None]) -> None:
        """Call it on the main thread. If it raises for lack of descriptors or threads, it has changed nothing."""
        self.dying = False  # The process ends as soon as `respond` returns.
        self._respond = respond
        self._waiting: deque[threading.Event] = deque()  # One for each _HANDLER_RUNS in the pipe.
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        self._handler = self._handle
        resources.fill_standard_descriptors()
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        try:
            threading.Thread(target=self._watch, name="trackmerge-signals", daemon=True).start()
        except RuntimeError:
            os.close(self._read)
            os.close(self._write)
            raise
        if (other := signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)  # An event loop has it.
        if self._previous not in (None, signal.SIG_IGN):
            signal.signal(signal.SIGTERM, self._handler)

    def uninstall(self) -> bool:
        if threading.current_thread() is not threading.main_thread():
            return False
        if signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, self._previous)
        if (other := signal.set_wakeup_fd(-1)) != self._write:
            signal.set_wakeup_fd(other)
        write, self._write = self._write, -1
        os.close(write)
        return True

    def _effect(self) -> Effect:
        if self._previous != signal.SIG_DFL or signal.getsignal(signal.SIGTERM) is not self._handler:
            return Effect.HANDLED
        return Effect.NONE if os.getpid() == 1 else Effect.FATAL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.dying |= self._effect() is Effect.FATAL
        if done := self._tell_thread():
            # If this very thread was closing, it must get on with that, and the watcher waits for it.
            if _closing_threads[threading.get_ident()] <= 0:
                done.wait()
        elif self.dying:
            _die()
        if callable(self._previous):
            self._previous(number, frame)

    def _tell_thread(self) -> threading.Event | None:
        self._waiting.append(done := threading.Event())
        try:
            os.write(self._write, bytes([_HANDLER_RUNS]))
        except OSError:
            self._waiting.remove(done)
            return None
        return done

    def _watch(self) -> None:
        answered = False  # A signal has had its response, and its handler has yet to run.
        while news := os.read(self._read, 4096):
            # The wakeup descriptor may be someone else's, and then only the handler brings the news.
            if signal.SIGTERM in news or (_HANDLER_RUNS in news and not answered):
                self._answer()
                news += _unread(self._read)
            for byte in news:
                if byte == signal.SIGTERM:
                    answered = True
                elif byte == _HANDLER_RUNS:
                    answered = False
                    self._waiting.popleft().set()
        os.close(self._read)

    def _answer(self) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
            return
        effect = self._effect()
        self.dying |= effect is Effect.FATAL
        with contextlib.suppress(
            Exception
        ):  # The handler waits for this thread, which must therefore live on.
            self._respond(Effect.FATAL if self.dying else effect)
        if self.dying:
            _die()


def _unread(descriptor: int) -> bytes:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return os.read(descriptor, 4096) if poller.poll(0) else b""


def _die() -> None:
    # Python lets only the main thread change a handler.
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(0))
    os.kill(os.getpid(), signal.SIGTERM)
