"""Moments on the training timeline: the host's clock, and on CUDA an event in the stream as well.

After a kernel has failed, any CUDA call may raise. That error is for the user's own code to meet, so none
leaves this module: it would replace theirs, and keep the tracker from closing.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from trackmerge.model.clock import Clock
from trackmerge.probes import collectives, cuda

_SEARCH_INTERVAL = 1.0
_MAX_EVENTS = 4_096

# Events are shared by the process and never freed: destroying one is a CUDA call too, on whichever thread.
_POOLS: dict[int, deque[Any]] = {}
_EVENTS: list[Any] = []


class Moment:
    """A reading of the host's clock, and of how many operations the rank's process groups have begun."""

    __slots__ = ("host", "issued")
    event: Any = None
    pool: deque[Any] | None = None

    def __init__(self, host: float) -> None:
        self.host, self.issued = host, collectives.issued()


class _DeviceMoment(Moment):
    """Also an event in the device's stream, which goes back to its pool with this object."""

    pool: deque[Any]

    def __init__(self, host: float, event: Any, pool: deque[Any]) -> None:
        self.event, self.pool = event, pool
        super().__init__(host)

    def __del__(self) -> None:
        self.pool.append(self.event)


class Stopwatch:
    """Marks moments, on the device too where this rank uses one."""

    def __init__(self, clock: Clock, devices: cuda.Devices) -> None:
        self._now, self._devices = clock.precise, devices
        self.device: int | None = None
        self._searched = -math.inf

    def mark(self) -> Moment:
        """Call it only where the user's own code could launch a kernel."""
        if (api := cuda.started()) is None:
            return Moment(self._now())
        if self._devices.due:
            self._devices.note()
        try:
            if (device := self._device(api)) is None or api.is_current_stream_capturing():
                return Moment(self._now())
            pool = _POOLS.setdefault(device, deque())
            if not pool:
                if len(_EVENTS) >= _MAX_EVENTS:
                    return Moment(self._now())
                _EVENTS.append(api.Event(enable_timing=True))
                pool.append(_EVENTS[-1])
            event = pool.pop()
            event.record(api.current_stream(device))
        except RuntimeError:
            return Moment(self._now())
        return _DeviceMoment(self._now(), event, pool)

    def mark_on_host(self) -> Moment:
        return Moment(self._now())

    def _device(self, api: Any) -> int | None:
        """An event on a card that holds none of this rank's tensors would open a context there."""
        if self.device is None and self._now() - self._searched > _SEARCH_INTERVAL:
            self._searched = self._now()
            candidates = (api.current_device(), *range(api.device_count()))
            try:
                held = {index: size for index in candidates if (size := api.memory_reserved(index))}
                self.device = max(held, key=lambda index: held[index] >= cuda.WORKING_BYTES, default=None)
            except RuntimeError:  # A pluggable allocator, such as RMM, keeps no counters.
                self.device = candidates[0]
        return self.device


def milliseconds(start: Moment, end: Moment, *, ask_device: bool = True) -> float | None:
    """None while the device has yet to pass both marks. It never waits."""
    if start.pool is None or start.pool is not end.pool:
        return (end.host - start.host) * 1000
    try:
        if not ask_device or cuda.started().is_current_stream_capturing():
            return None
        if not (end.event.query() and start.event.query()):
            return None
        # Marks on two streams may be passed in either order.
        return max(float(start.event.elapsed_time(end.event)), 0.0)
    except RuntimeError:
        return None
