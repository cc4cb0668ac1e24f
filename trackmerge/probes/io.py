"""Tells whether a rank's own code is reading or writing, as it does while it saves or loads."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

# Trackers and samplers move a few bytes all the time, on threads of their own.
_LEAST_RATE_OF_PROCESS = 2**20


class Transfers:
    """Any byte of the training thread counts, and a mebibyte a second of the whole process. It needs Linux."""

    def __init__(self, native_thread: int | None) -> None:
        self._paths = Path(f"/proc/self/task/{native_thread}/io"), Path("/proc/self/io")
        self._before: tuple[float, int, int] | None = None
        self._latest = -math.inf

    def latest(self, now: float) -> float:
        """When bytes were last seen to move, between two calls with no `forget` between them."""
        thread, process = map(_bytes_moved, self._paths)
        if self._before:
            then, thread_before, process_before = self._before
            if thread != thread_before or process - process_before > _LEAST_RATE_OF_PROCESS * max(
                now - then, 0.5
            ):
                self._latest = now
        self._before = now, thread, process
        return self._latest

    def forget(self) -> None:
        self._before = None


def _bytes_moved(path: Path) -> int:
    with contextlib.suppress(OSError, KeyError, ValueError):
        fields = dict(line.split(b": ") for line in path.read_bytes().splitlines())
        return int(fields[b"rchar"]) + int(fields[b"wchar"])
    return 0


def cpu_seconds(native_thread: int | None) -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/self/task/{native_thread}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return 0.0
