"""What torch knows about its CUDA devices. Nothing here starts CUDA or waits for a device.

Only the training thread reads the allocator. That holds the GIL while it waits for a lock which `empty_cache` may
hold for long.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from trackmerge.model.frames import ALLOCATOR_STATS
from trackmerge.model.notices import FailOpen
from trackmerge.probes import GIB, Readings, stat

_ALLOCATED, _RESERVED, _PEAK = (stat(name, adds_up=True) for name in ALLOCATOR_STATS)
# A rank that holds less on a card may only have left something there, such as a scalar on the default device.
WORKING_BYTES = 128 * 2**20
_SURVEY_EVERY = 10  # Readings between looks at the devices that have held nothing so far.


def started() -> Any:
    """`torch.cuda` once the user has started it, else None."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None


def error() -> RuntimeError | None:
    """What a failed kernel makes every later call raise. This calls CUDA, so it is not for our threads."""
    cuda = started()
    try:
        for index in range(cuda.device_count() if cuda else 0):
            if sys.modules["torch"]._C._cuda_hasPrimaryContext(index):  # Asking another card would start it.
                cuda.default_stream(index).query()
    except RuntimeError as raised:
        return raised
    return None


class Devices:
    """Facts that only the training thread may ask torch for, kept for the sampler.

    The current device is per thread. And the allocator's counters are read with the GIL in hand, under a lock that
    `empty_cache` holds for as long as the device takes, so a reading on another thread could stop them all.
    """

    def __init__(self) -> None:
        self.current: int | None = None
        self.uuids: list[str] = []
        # Both are replaced as a whole, so that the sampler needs no lock.
        self.memory: dict[int, Readings] = {}
        # The most bytes ever held on each device. With the present ones, `empty_cache` would rename a series.
        self.held: dict[int, float] = {}
        self.due = False  # The sampler asks for a fresh look.
        self._maker = threading.get_ident()
        self._trainer: int | None = None
        self._readings = 0
        self._guard = FailOpen("the reading of torch's GPU memory")

    def begin(self) -> None:
        """Takes a first look, unless a background thread is binding the tracker."""
        if threading.get_ident() == self._maker:
            self._look()
        self.due = True

    def note(self) -> None:
        """Call it in a log or a hook when `due`.

        The training thread is the one that made the tracker. If that one never calls, it is the first that does.
        """
        thread = threading.get_ident()
        if thread == self._maker or self._trainer in (None, thread):
            self._trainer, self.due = thread, False
            self._look()

    def _look(self) -> None:
        if (cuda := started()) is None:
            return
        # It raises if an earlier kernel has failed, which the user's code will learn.
        with self._guard, contextlib.suppress(RuntimeError):
            if cuda.is_current_stream_capturing():
                return
            if not self.uuids:
                devices = map(cuda.get_device_properties, range(cuda.device_count()))
                self.uuids = [str(getattr(device, "uuid", "")) for device in devices]
            self.current = cuda.current_device()
            self._read_allocator(cuda)

    def _read_allocator(self, cuda: Any) -> None:
        settled = max(self.held.values(), default=0) >= WORKING_BYTES and self._readings % _SURVEY_EVERY
        self._readings += 1
        indices = {*self.held, self.current or 0} if settled else range(len(self.uuids))
        self.memory = memory = {index: _counters(cuda, index) for index in indices}
        sizes = {index: readings.get(_RESERVED, 0) * GIB for index, readings in memory.items()}
        self.held = {**self.held, **{i: size for i, size in sizes.items() if size > self.held.get(i, 0)}}


def _counters(cuda: Any, index: int) -> Readings:
    """They are kept on the host. The peak is the user's own, and is never reset."""
    try:
        stats = cuda.memory_stats_as_nested_dict(index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    except (RuntimeError, KeyError):  # A pluggable allocator, such as RMM, keeps none.
        return {}
    return {
        _ALLOCATED: allocated["current"] / GIB,
        _RESERVED: reserved["current"] / GIB,
        _PEAK: allocated["peak"] / GIB,
    }
