"""Descriptors and threads, of which a scheduler or a container may leave a process very few."""

from __future__ import annotations

import contextlib
import os
import threading
import time

_THREAD_EXIT = 1.0


class Shortage(OSError):
    """The process cannot have the descriptors or threads that trackmerge needs."""


def fill_standard_descriptors() -> None:
    """Opens /dev/null as each of stdin, stdout and stderr that is closed.

    Otherwise our next socket or file would get that number, and with it whatever any library prints.
    """
    with contextlib.suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)


def require_descriptors(count: int) -> None:
    """Raises `Shortage` unless so many more files can be opened."""
    fill_standard_descriptors()
    try:
        with contextlib.ExitStack() as opened:
            for _ in range(count):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise Shortage(f"{count} more files cannot be opened: {error.strerror}") from None


def require_threads(count: int) -> None:
    """Raises `Shortage` unless so many more threads can start. It tries them, since limits come from many places.

    Only libzmq needs this, once in a process: it aborts the process if one of its threads cannot start. A Python
    thread that cannot start raises RuntimeError, which the code that starts it handles.
    """
    release, started = threading.Event(), []
    try:
        for _ in range(count):
            (thread := threading.Thread(target=release.wait, daemon=True)).start()
            started.append(thread)
    except RuntimeError:
        raise Shortage(f"{count} more threads cannot be started") from None
    finally:
        release.set()
    deadline = time.monotonic() + _THREAD_EXIT
    for thread in started:
        thread.join()
        # The kernel counts a thread for a moment longer than Python does.
        while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
            time.sleep(0.0002)
