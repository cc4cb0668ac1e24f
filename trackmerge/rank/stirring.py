"""Tells whether a training thread that neither logs nor trains is still at work, as in scoring or uploading."""

from __future__ import annotations

import math
from collections import deque
from types import FrameType

from trackmerge.probes import cuda, sockets
from trackmerge.probes.io import Transfers, cpu_seconds

# Trackers send in bursts, and a loop that polls is now and then caught outside its sleep. So a sign must recur.
_LOOKS, _ENOUGH = 5, 3
_LEAST_BYTES = 512  # Between two looks. torch's threads ask the job's store for a few all the time.
_BUSY = 0.2  # Of a core.


def _seen(*_: object) -> None:
    """A frame's trace function. Python calls it only under a debugger, and it then does nothing."""


class Stirring:
    """`look` at the thread with each heartbeat for which it is idle, and `forget` with any other."""

    def __init__(self, native_thread: int | None) -> None:
        self.hub_port = 0
        self.progressed = -math.inf  # When bytes last moved, or the stack went on to other code.
        self.is_busy = False  # It runs, but in one place. That may be a loop that never ends.
        self._thread, self._transfers = native_thread, Transfers(native_thread)
        self._sockets: dict[str, int] | None = None
        self._places: deque[object] = deque(maxlen=_LOOKS + 1)
        self._sent: deque[bool] = deque(maxlen=_LOOKS)
        self._ran: deque[bool] = deque(maxlen=_LOOKS)
        self._last: tuple[float, float, int] | None = None

    def forget(self) -> None:
        if self._last:
            self._transfers.forget()
            self._sockets, self._last, self.is_busy = None, None, False
            for looks in (self._places, self._sent, self._ran):
                looks.clear()

    def look(self, top: FrameType, now: float) -> None:
        self.progressed = max(self.progressed, self._transfers.latest(now))
        if self._has_moved_on(top) | self._sends():
            self.progressed = now
        spent = cpu_seconds(self._thread)
        if self._last:
            then, before, earlier_top = self._last
            # A thread that waits for its card spins.
            computes = spent - before > _BUSY * (now - then) and not cuda.started()
            self._ran.append(computes or id(top) != earlier_top or top.f_trace is None)
        # Holding the frame would keep its tensors alive, and its id may be used again. So it gets a mark.
        top.f_trace = top.f_trace or _seen
        self._last, self.is_busy = (now, spent, id(top)), sum(self._ran) >= _ENOUGH

    def _has_moved_on(self, top: FrameType | None) -> bool:
        place, places = [], self._places
        while top is not None:
            place.append((id(top.f_code), top.f_lasti))
            top = top.f_back
        places.append(place)
        changes = [earlier != later for earlier, later in zip(places, list(places)[1:], strict=False)]
        has_settled = len(places) > 3 and places[-4] == places[-3] != places[-2] == places[-1]
        return has_settled or (sum(changes) >= _ENOUGH and changes[-1])

    def _sends(self) -> bool:
        before, self._sockets = self._sockets, sockets.bytes_moved(self.hub_port)
        if before is not None:
            moved = sum(count - before.get(name, 0) for name, count in self._sockets.items())
            self._sent.append(moved >= _LEAST_BYTES)
        return sum(self._sent) >= _ENOUGH and self._sent[-1]
