"""A rank's connection to the hub: finding it, hearing its answers, and saying so when that fails.

Each answer carries the hub's time, from which the rank learns how far its own clock is off.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from trackmerge.model.notices import Once
from trackmerge.wire import messages, resources, sockets
from trackmerge.wire.messages import Ack
from trackmerge.wire.sockets import Endpoint

_RESEND = 1.0  # Seconds without an answer, after which a frame is sent again.

_QUICK_ANSWER = 0.05  # Only a quick answer says much about the hub's clock.
_ANSWERS_ENOUGH = 3
_ANSWERS_KEPT = 120

_RECENT_ANSWER = 3.0  # A hub that has answered within so many seconds is slow, and not gone.


class HubLink:
    """`locate` returns the hub's endpoint if it is known by now. It is asked until a hub has answered."""

    def __init__(
        self, locate: Callable[[], Endpoint | None], on_found: Callable[[], None], world_size: int
    ) -> None:
        self.endpoint: Endpoint | None = None
        self.found = False
        self.ended = False  # The hub has closed, and takes nothing more.
        self.taken = -1  # The last frame that it had from this rank by then.
        self._locate, self._on_found = locate, on_found
        # Thousands of ranks that look for the hub must not flood the job's store.
        self._search_pause = min(world_size / 500, _RESEND)
        self._socket: sockets.Socket | None = None

    def send(self, data: bytes) -> float:
        """Never waits. Returns the seconds after which to send again, if no answer has come."""
        if not self.found and (endpoint := self._locate()) not in (None, self.endpoint):
            assert endpoint is not None
            with contextlib.suppress(resources.Shortage):  # The next call tries again.
                socket = sockets.connect(endpoint)
                self.close()
                self.endpoint, self._socket = endpoint, socket
        if self._socket is None:
            return self._search_pause
        sockets.send(self._socket, data)
        return _RESEND

    def answer(self, sequence: int, timeout: float) -> Ack | None:
        """The acknowledgement of this frame, if it comes in time."""
        if self._socket is None:
            time.sleep(timeout)
        while self._socket and self._socket.poll(round(timeout * 1000)):
            ack = messages.decode_reply(self._socket.recv())
            if isinstance(ack, Ack) and ack.ended:
                # A hub that never knew this rank may be an earlier attempt's, so the search goes on.
                self.ended, self.taken = self.found, ack.sequence
            elif isinstance(ack, Ack) and ack.sequence == sequence:
                if not self.found:
                    self._on_found()
                self.found = True
                return ack
        return None

    def close(self) -> None:
        if self._socket:
            self._socket.close()


class HubClock:
    """Add `offset` to this node's time to get the hub's. Rank 0 shares the hub's clock."""

    def __init__(self, rank: int) -> None:
        self.offset = 0.0
        self.known = self._shared = rank == 0
        self._answers = 0
        self._errors: deque[float] = deque(maxlen=_ANSWERS_KEPT)

    @property
    def doubt(self) -> float:
        """By how much the offset may be wrong, as the quickest of the recent answers shows."""
        return min(self._errors, default=0.0)

    def compare(self, sent: float, hub_time: float, received: float) -> None:
        """The hub read its clock between `sent` and `received`. The offset moves only as far as that demands."""
        if not self._shared:
            self._answers += 1
            self.offset = min(max(self.offset, hub_time - received), hub_time - sent)
            self.known |= received - sent < _QUICK_ANSWER or self._answers >= _ANSWERS_ENOUGH
            self._errors.append(received - sent)


class _Cause(NamedTuple):
    """Why values do not reach the hub. `problem` completes the sentence "rank 3 ..."."""

    problem: str
    advice: str


class LossWarnings:
    """Tells the user about values that did not reach the hub: one warning while the job runs, and one total."""

    def __init__(self, rank: int, link: HubLink) -> None:
        self._rank, self._link = rank, link
        self._count = 0
        self._answered = -math.inf
        self._once = Once()

    def answered(self) -> None:
        self._answered = time.monotonic()

    def unreachable(self) -> None:
        if self._rank:
            message = "rank %d %s. Training continues, and its values wait in memory. %s"
            self._once.warn(message, self._rank, *self._cause(), topic="early")

    def too_late(self, count: int, *, closing: bool) -> None:
        self._count += count
        if self._count and not closing:
            message = "rank 0 has closed, so what rank %d logs from now on is dropped."
            self._once.warn(message, self._rank, topic="early")

    def total(self, more: int, *, has_failed: bool) -> None:
        if count := self._count + more:
            is_early = has_failed and not self._link.found and self._link.endpoint is not None
            problem, advice = _Cause("failed before the hub had answered", "") if is_early else self._cause()
            advice = "" if "early" in self._once else advice
            self._once.warn(
                "%s values of rank %d are lost: it %s. %s", f"{count:,}", self._rank, problem, advice
            )

    def _cause(self) -> _Cause:
        if self._link.ended and self._rank:
            return _Cause(
                "had not sent them when rank 0 closed", "Raise TRACKMERGE_CLOSE_TIMEOUT to make rank 0 wait."
            )
        if self._link.ended or time.monotonic() - self._answered < _RECENT_ANSWER:
            return _Cause(
                "could not send them all within the close timeout", "Raise TRACKMERGE_CLOSE_TIMEOUT."
            )
        if self._link.found or not self._rank:  # Its address has worked, or needs no network.
            return _Cause(
                f"gets no answer from the hub at {self._link.endpoint}",
                "The hub is stopped, overloaded or gone"
                + (", or the network has failed." if self._rank else "."),
            )
        if self._link.endpoint is None:
            return _Cause(
                "has not learnt where the hub is", "Check that rank 0 calls wrap as often as the others do."
            )
        return _Cause(
            f"cannot reach the hub at {self._link.endpoint}",
            "Check that rank 0 is running and that this port is open between the nodes. "
            "TRACKMERGE_HUB_HOST and TRACKMERGE_HUB_PORT choose another address.",
        )
