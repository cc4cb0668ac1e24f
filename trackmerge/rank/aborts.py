"""Gives a rank on NCCL a moment to speak before torch aborts it.

When a kernel has failed, NCCL's watchdog thread throws an exception that nothing catches, and C++ ends the process.
That can happen within milliseconds, before any Python code has met the error. C++ first calls its *terminate
handler*, so ours takes that place, and calls the earlier handler when it is done. The process ends as it would have.

A handler in Python needs Python's lock, and a compiled rank that waits for others may hold that for good. NCCL's
timeout must still be able to end such a rank. So our handler is only leased: the sender renews the lease all the
time, and if it cannot, a timer of the C library puts the earlier handler back without running any Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable

_LEASE = 3  # Seconds.
LONGEST_HOLD = 8  # Then the process is aborted, whatever our handler is blocked in.
_CLOCK_MONOTONIC, _SIGEV_THREAD = 1, 2
_Handler = ctypes.CFUNCTYPE(None)


class _SigEvent(ctypes.Structure):
    """Linux's `struct sigevent`, as it is filled to have a function called on a new thread."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


class _Timer:
    """Calls a C function with one argument, some time after it was last set."""

    def __init__(self, function: object, argument: int | None) -> None:
        self._library, self._id = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = _SigEvent(argument, 0, _SIGEV_THREAD, ctypes.cast(function, ctypes.c_void_p))  # type: ignore[arg-type]
        if self._library.timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError("no timer can be made")

    def set(self, seconds: int) -> None:
        """0 stops it."""
        self._library.timer_settime(self._id, 0, (ctypes.c_long * 4)(0, 0, seconds, 0), None)


class _Lease:
    """Our handler, in place of the one that the process had."""

    def __init__(self) -> None:
        runtime = ctypes.CDLL("libstdc++.so.6")
        self._get, self._set = runtime["_ZSt13get_terminatev"], runtime["_ZSt13set_terminatePFvvE"]
        self._get.restype, self._set.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        self._earlier, self._callback = self._get(), _Handler(self._terminate)
        self._ours = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._expiry, self._deadline = _Timer(self._set, self._earlier), _Timer(ctypes.CDLL(None).abort, None)
        self._terminating = threading.RLock()

    def renew(self) -> None:
        """A handler that someone else has set since is left alone."""
        is_ours_to_set = self._get() in (self._earlier, self._ours)
        self._expiry.set(_LEASE if is_ours_to_set else 0)
        if is_ours_to_set:
            self._set(self._ours)

    def end(self, *, has_timers: bool = True) -> None:
        if has_timers:
            self._expiry.set(0)
        if self._get() == self._ours:
            self._set(self._earlier)

    def _terminate(self) -> None:
        with self._terminating:  # Each group has a watchdog, and the second must not cut the first short.
            self._deadline.set(LONGEST_HOLD)
            for respond in list(_responders):
                with contextlib.suppress(BaseException):
                    respond()
            _Handler(self._earlier)()


_responders: list[Callable[[], None]] = []
_lease: _Lease | None = None
_lock = threading.Lock()


def hold_for(respond: Callable[[], None]) -> None:
    """For the next few seconds, an abort first calls `respond`, on the thread that is aborting."""
    global _lease
    with _lock:
        _lease = _lease or _Lease()
        if respond not in _responders:
            _responders.append(respond)
        _lease.renew()


def release(respond: Callable[[], None]) -> None:
    with _lock:
        if respond in _responders:
            _responders.remove(respond)
        if _lease and not _responders:
            _lease.end()


def _in_forked_child() -> None:
    """A child inherits the handler, and none of the timers."""
    global _lease, _lock
    if _lease:
        _lease.end(has_timers=False)
    _lease, _lock = None, threading.Lock()
    _responders.clear()


os.register_at_fork(after_in_child=_in_forked_child)
