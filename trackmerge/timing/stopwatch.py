"""Measures stretches of time: on the host's clock, and on CUDA by events in the stream.

After a kernel has failed, any CUDA call may raise. That error is for the user's own code to meet, so none
leaves this module: it would replace theirs, and keep the tracker from closing.
"""

from __future__ import annotations

import math
from typing import Any

from trackmerge.model.clock import Clock
from trackmerge.probes import collectives, cuda
from trackmerge.timing.parts import Part
from trackmerge.timing.step import Stretch

_SEARCH_INTERVAL = 1.0
_MAX_EVENTS = 16_384

# Events are shared by the process and never freed: destroying one is a CUDA call too, on whichever thread.
_POOLS: dict[int, list[Any]] = {}
_EVENTS: list[Any] = []


class Stopwatch:
    """Each lap begins where the last one ended. Laps must be `read` in order."""

    def __init__(self, clock: Clock, devices: cuda.Devices) -> None:
        self._now, self._devices = clock.precise, devices
        self._device: int | None = None
        self._pool: list[Any] = []
        self._searched = -math.inf
        self._since = self._now()
        self._issued: int | None = collectives.issued()
        self._latest: Any = None  # The event at the end of the last lap.
        self._read: Any = None  # The one up to which laps have been read.

    @property
    def has_device(self) -> bool:
        return self._device is not None

    def use(self, device: int) -> None:
        """The first card stays, since events of two cards cannot be compared."""
        if self._device is None:
            self._device, self._pool = device, _POOLS.setdefault(device, [])

    def count_collectives(self, wanted: bool) -> None:
        self._issued = collectives.issued() if wanted else None

    def lap(self, part: Part, site: object, on_device: bool) -> Stretch:
        """Call it `on_device` only where the user's own code could launch a kernel."""
        began, now = self._since, self._now()
        self._since, ms = now, (now - began) * 1000
        stretch = Stretch(part, began, now, site, ms, ms)
        if self._issued is not None:
            before, self._issued = self._issued, collectives.issued()
            stretch.issued = max(self._issued - before, 0)
        if on_device and (api := cuda.started()):
            self._mark(stretch, api)
        return stretch

    def read(self, stretches: list[Stretch], *, ask_device: bool) -> bool:
        """Gives them the device's times, and says whether it has passed them all. It never waits."""
        if self._device is None:
            return True
        events = [stretch.event for stretch in stretches if stretch.event]
        try:
            if events and (not ask_device or cuda.started().is_current_stream_capturing()):
                return False
            if not all(event.query() for event in reversed(events)):
                return False
            for stretch in stretches:
                self._time_on_device(stretch)
        except RuntimeError:
            return False
        return True

    def _time_on_device(self, stretch: Stretch) -> None:
        earlier, event, stretch.event = self._read, stretch.event, None
        if earlier and event:
            elapsed = float(earlier.elapsed_time(event))
            stretch.ms = max(elapsed, 0.0)
            stretch.host = min(stretch.host, stretch.ms)
            if (
                elapsed < 0
            ):  # It is on a stream that runs ahead, so the next lap counts from the earlier mark.
                earlier, event = event, earlier
        self._read = event
        if earlier:
            self._pool.append(earlier)

    def _mark(self, stretch: Stretch, api: Any) -> None:
        if self._devices.due:
            self._devices.note()
        start, self._latest = self._latest, None
        try:
            if self._device is None:
                self._search(api)
            if self._device is None or api.is_current_stream_capturing():
                return
            if start and not stretch.part.computes and not start.query():
                stretch.host = 0.0  # The device is still at earlier work, so the host has cost it nothing.
            if not self._pool:
                if len(_EVENTS) >= _MAX_EVENTS:
                    return
                _EVENTS.append(api.Event(enable_timing=True))
                self._pool.append(_EVENTS[-1])
            event = self._pool.pop()
            event.record(api.current_stream(self._device))
            stretch.event = self._latest = event
        except RuntimeError:
            return

    def _search(self, api: Any) -> None:
        """An event on a card that holds none of this rank's tensors would open a context there."""
        if self._now() - self._searched <= _SEARCH_INTERVAL:
            return
        self._searched = self._now()
        candidates = (api.current_device(), *range(api.device_count()))
        try:
            held = {index: size for index in candidates if (size := api.memory_reserved(index))}
        except RuntimeError:  # A pluggable allocator, such as RMM, keeps no counters.
            held = {candidates[0]: 0}
        if held:
            self.use(max(held, key=lambda index: held[index] >= cuda.WORKING_BYTES))
