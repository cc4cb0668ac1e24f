"""Rank 0's calls on a run that counts its own steps, as W&B's does.

Such a run must get the calls in the order in which they were made, and a merged value is known only a little later.
So every call waits its turn: it is queued in rank 0, travels in that rank's frames, is stored in the journal, and is
written when its merged values are known. The tracker then counts the steps as it would have without us.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Literal

import msgspec

_FRAME_BYTES = 4 * 2**20  # A frame takes calls until it has this much.
_LARGEST_CALL = 20 * 2**20
_MAX_WAITING_BYTES = 64 * 2**20
CALL_BYTES = 300  # What a call takes in memory, apart from its payload.


class Order(msgspec.Struct, frozen=True, omit_defaults=True):
    """Says that a sink counts its own steps, and where its counter stood when the attempt began."""

    axis: str = ""  # A framework gives no `step=`, and logs its step under this key.
    first: int = 0  # The number of the run's next row.
    next_step: int | None = None  # The user's next step, if the run has more rows than that.
    known: tuple[str, ...] = ()  # The user's keys that the run has already.
    has_calls: bool = True  # Otherwise rank 0's calls are not known, and rows are made from the steps.
    has_companion: bool = True  # A run beside this one can take what has no place in it.

    @property
    def counter(self) -> int:
        """What the run's counter would be if it had only the user's rows."""
        return self.first if self.next_step is None else self.next_step


class Place(msgspec.Struct, array_like=True, frozen=True):
    """The points to which a call has added, for keys that were all at the same step."""

    op: int
    slot: int
    visit: int
    step: int
    names: tuple[str, ...]


class RunCall(msgspec.Struct, omit_defaults=True, gc=False):
    """One call. Its numbers are at `places` if they are merged. All else is in `payload`, as the backend encoded it.

    A `tracker` call is a `Tracker.log`, and a `log` call is the user's or a framework's own. An `other` call adds
    to no row, such as a write to the summary.
    """

    kind: Literal["tracker", "log", "other"]
    time: float
    step: int | None = None  # These two are the arguments of W&B's `log`.
    commit: bool | None = None
    at: int | None = None  # The user's step for it, on the framework's axis if there is one.
    places: tuple[Place, ...] = ()
    payload: bytes = b""
    names: tuple[str, ...] = ()  # The keys in the payload.
    stamp: float | None = None  # The time that the user gave its row.
    sink: int = 0
    serial: int = 0

    @property
    def commits(self) -> bool:
        return self.step is None if self.commit is None else self.commit

    @property
    def position(self) -> int | None:
        """The step at which the other ranks log what belongs with this call."""
        return self.places[0].step if self.at is None and self.places else self.at


class Horizon(msgspec.Struct, omit_defaults=True):
    """The hub has merged all that the ranks have sent, apart from points at `step` and above."""

    step: int | None = None
    complete: bool = False  # Nothing at all is left, and someone waits for the delivery.


class Queued(msgspec.Struct, gc=False):
    """A call in rank 0. It is `ready` once its places or its payload are filled in."""

    call: RunCall
    row: int  # What the run's counter was, by rank 0's count.
    ready: bool


class CallQueue:
    """The calls for one sink. The user's own are kept until the hub has written them, so that rank 0 can step in.

    Any thread may `put`, and the sender's thread takes. `on_bypass` is called when rank 0 does step in.
    """

    def __init__(self, sink: int, on_bypass: Callable[[], None]) -> None:
        self.on_bypass = on_bypass
        self.closed = False
        self.written = 0  # The serial of the last call that the hub has written.
        self._sink, self._serial = sink, 0
        self._untaken: deque[Queued] = deque()
        self._taken: deque[Queued] = deque()
        # The former is counted by whoever puts, and the latter under the lock.
        self._added_bytes = self._freed_bytes = 0
        self._has_huge_call = False
        self._lock = threading.Lock()

    @property
    def has_unwritten(self) -> bool:
        return not self.closed and bool(self._untaken or self.written < self._serial)

    @property
    def overfull(self) -> bool:
        return self._has_huge_call or self._added_bytes - self._freed_bytes > _MAX_WAITING_BYTES

    @property
    def has_ready(self) -> bool:
        with self._lock:
            return self._may_take(force=False)

    def put(self, queued: Queued) -> None:
        self._added_bytes += CALL_BYTES
        self._untaken.append(queued)

    def fill(self, queued: Queued, payload: bytes, names: tuple[str, ...]) -> None:
        """Gives a call its payload, which makes it ready."""
        queued.call.payload, queued.call.names = payload, names
        self._added_bytes += len(payload)
        self._has_huge_call |= len(payload) > _LARGEST_CALL
        queued.ready = True

    def take(self, *, force: bool = False) -> list[RunCall]:
        """The next calls, for one frame. With `force` it does not wait for those that are not ready."""
        calls: list[RunCall] = []
        size = 0
        with self._lock:
            while size < _FRAME_BYTES and self._may_take(force=force):
                queued = self._untaken.popleft()
                self._serial += 1
                call = queued.call
                call.sink, call.serial = self._sink, self._serial
                if call.payload:
                    self._taken.append(queued)
                else:
                    self._freed_bytes += CALL_BYTES
                size += CALL_BYTES + len(call.payload) + sum(map(len, call.names))
                size += sum(sum(map(len, place.names)) for place in call.places)
                calls.append(call)
        return calls

    def confirm(self, serial: int) -> None:
        """The hub has written the calls up to this one."""
        with self._lock:
            self.written = max(self.written, serial)
            while self._taken and self._taken[0].call.serial <= serial:
                self._freed_bytes += CALL_BYTES + len(self._taken.popleft().call.payload)

    def unwritten(self) -> list[Queued]:
        with self._lock:
            return [*self._taken, *self._untaken.copy()]

    def withdraw(self) -> list[Queued]:
        """Empties the queue. The hub gets no further call."""
        with self._lock:
            self.closed = True
            found = [*self._taken, *(self._untaken.popleft() for _ in range(len(self._untaken)))]
            self._taken.clear()
        return found

    def _may_take(self, *, force: bool) -> bool:
        if self.closed or not self._untaken:
            return False
        head = self._untaken[0]
        return (force or head.ready) and len(head.call.payload) <= _LARGEST_CALL
