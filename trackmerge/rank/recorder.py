"""The training thread's side of `log`: check, copy, append. It does no I/O, and waits for nothing."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Mapping
from operator import attrgetter, countOf
from typing import Any

import numpy as np

from trackmerge.model.clock import Clock
from trackmerge.model.notices import Once
from trackmerge.model.records import Key, Op
from trackmerge.probes.cuda import Devices
from trackmerge.rank.calls import Call, Counted, Layout, Signal
from trackmerge.rank.heartbeat import Activity
from trackmerge.rank.staging import STAGING
from trackmerge.rank.values import Reader, Unreadable, flatten, read_step

OPS = {"mean": Op.MEAN, "sum": Op.SUM, "min": Op.MIN, "max": Op.MAX}
_PLAIN = frozenset((float, int, bool))
_NUMBERS = _PLAIN | {np.float64, np.float32, np.int64, np.int32}
_LARGEST = sys.float_info.max
_is_cpu = attrgetter("is_cpu")
_CALL_COST = 4  # What a call takes in memory, counted in values.
_MAX_LAYOUTS = 1_000
_MAX_LAYOUT_KEYS = 100_000  # In all cached layouts together.

Listener = Callable[[Call], None]
# Offered each value that is no number, with its key and step. Says whether it has been dealt with.
MediaTaker = Callable[[str, Any, "int | None"], bool]


class Recorder:
    """A bounded queue of calls. Any thread may add to it, and only the sender takes from it."""

    def __init__(self, limit: int, clock: Clock, activity: Activity, devices: Devices) -> None:
        self.dropped = 0  # Values for which there was no room.
        self.dropped_name = ""  # The key of one of those.
        self._calls: deque[Call | Signal] = deque()
        self._limit, self._wall, self._activity, self._devices = limit, clock.wall, activity, devices
        self._added = self._taken = 0  # In values. Each has one writing thread.
        self._layouts: dict[object, Layout] = {}
        self._layout_keys = 0
        self._listeners: tuple[Listener, ...] = ()
        self._take_media: MediaTaker = lambda key, value, step: False
        self._skipped = Once()

    def listen(self, listener: Listener, *, catch_up: bool = False) -> None:
        """It sees each of the user's calls before that is queued, on the logging thread, so it must be quick.

        With `catch_up`, which is for before the sender starts, it also sees the calls that wait already.
        """
        if listener not in self._listeners:
            for call in self._calls.copy() if catch_up else ():
                if isinstance(call, Call) and not call.whole:
                    listener(call)
            self._listeners += (listener,)

    def stop_listening(self, listener: Listener) -> None:
        self._listeners = tuple(other for other in self._listeners if other != listener)

    def send_media_to(self, taker: MediaTaker) -> None:
        self._take_media = taker

    def drop_everything(self) -> None:
        """For a rank that has no sender. Calls are still checked."""
        self._limit, self._take_media = 0, lambda key, value, step: True
        self.take_all()

    def record(self, metrics: Mapping[str, Any], step: Any, weight: Any, reduce: str) -> None:
        """The usual call, with known keys and plain numbers or CPU scalars, takes the short way."""
        try:
            layout = self._layouts[reduce, tuple(metrics)]
            values = tuple(metrics.values())
        except (KeyError, TypeError, AttributeError):
            return self.record_any(metrics, step, weight, op_named(reduce), remember_as=reduce)
        if not (
            (step is None or (type(step) is int and 0 <= step < 0x4000_0000_0000_0000))
            and type(weight) in _PLAIN
            and 0 <= weight <= _LARGEST
            and (
                (layout.plain and _PLAIN.issuperset(map(type, values)))
                or (values := _scalars(values, layout))
            )
        ):
            return self.record_any(metrics, step, weight, OPS[reduce])
        call = Call(self._wall(), step, layout, values, weight if reduce == "mean" else 1.0)
        if self._devices.due or self._added - self._taken >= self._limit:
            return self._append(call, has_room=self._added - self._taken < self._limit)
        # The rest is `_append` written out, to save two calls.
        self._activity.progressed = call.time
        for listener in self._listeners:
            listener(call)
        self._added += len(values) + _CALL_COST
        self._calls.append(call)
        return None

    def record_any(
        self,
        metrics: Mapping[str, Any],
        step: Any,
        weight: Any,
        op: Op,
        *,
        whole: bool = False,
        batches: int = 0,
        subject: str = "",
        origin: object = None,
        remember_as: str | None = None,
    ) -> None:
        step = step if step is None or isinstance(step, Counted) else read_step(step)
        reader = Reader(weight, op)
        read, others = {}, []
        for name, value in flatten(metrics):
            try:
                read[name] = reader.read(name, value)
            except Unreadable as reason:
                others.append((name, value, reason))
        for name, value, why in others:
            if not self._take_media(name, value, step):
                self.skip(name, str(why))
        names = tuple(read)
        layout = self._layout(
            (op, names, batches, subject),
            lambda: Layout([Key(n, op=op, subject=subject) for n in names], batches),
        )
        if remember_as and names == tuple(metrics):
            self._layouts[remember_as, names] = layout
        has_room = self._added - self._taken < self._limit
        copies = STAGING.copy(reader.waiting) if reader.waiting and has_room else None
        call = Call(self._wall(), step, layout, tuple(read.values()), reader.weight, whole, copies, origin)
        return self._append(call, has_room=has_room)

    def record_times(
        self, times: dict[Key, float], step: int | None, count: int | None, time: float | None = None
    ) -> None:
        """One iteration's phases. With a `count`, they merge by that and are published at `step`."""
        layout = self._layout(tuple(times), lambda: Layout(list(times)))
        place = step if count is None else Counted(count, step)
        call = Call(time or self._wall(), place, layout, tuple(times.values()), whole=True)
        self._queue(call, has_room=self._added - self._taken < self._limit)

    def signal(self, signal: Signal) -> None:
        self._added += _CALL_COST
        self._calls.append(signal)

    def flush(self) -> None:
        self.signal(Signal.FLUSH)

    def skip(self, name: str, reason: str) -> None:
        self._skipped.warn("%r is skipped, because it is %s.", name, reason, topic=name)

    def peek(self) -> Call | Signal | None:
        return self._calls[0] if self._calls else None

    def take(self) -> int:
        """Removes the oldest entry, and returns its number of values."""
        entry = self._calls.popleft()
        count = len(entry.values) if isinstance(entry, Call) else 0
        self._taken += count + _CALL_COST
        return count

    def take_all(self) -> int:
        count = 0
        with contextlib.suppress(IndexError):
            while True:
                count += self.take()
        return count

    def _append(self, call: Call, *, has_room: bool) -> None:
        self._activity.progressed = call.time
        for listener in self._listeners:
            listener(call)
        self._queue(call, has_room=has_room)
        if self._devices.due:
            self._devices.note()

    def _queue(self, call: Call, *, has_room: bool) -> None:
        if has_room:
            self._added += len(call.values) + _CALL_COST
            self._calls.append(call)
            return
        self.dropped_name = call.layout.first_name or self.dropped_name
        self.dropped += len(call.values)
        for queued in call.queued:
            queued.ready = True

    def _layout(self, identity: object, make: Callable[[], Layout]) -> Layout:
        if (layout := self._layouts.get(identity)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS or self._layout_keys >= _MAX_LAYOUT_KEYS:
                self._layouts.clear()
                self._layout_keys = 0
            layout = self._layouts[identity] = make()
            self._layout_keys += len(layout.keys)
        return layout


def op_named(reduce: object) -> Op:
    if not isinstance(reduce, str) or reduce not in OPS:
        raise ValueError(f"trackmerge: reduce must be 'mean', 'sum', 'min' or 'max', not {reduce!r}")
    return OPS[reduce]


def _scalars(values: tuple[Any, ...], layout: Layout) -> tuple[Any, ...]:
    """The values as numbers if each is one, or is a CPU tensor that holds one. Otherwise nothing."""
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    try:
        if countOf(map(type, values), tensor) == len(values):
            layout.plain = False
            return tuple(map(tensor.item, values)) if all(map(_is_cpu, values)) else ()
        kinds = set(map(type, values))
        layout.plain = kinds <= _PLAIN
        if kinds - {tensor} <= _NUMBERS and all(v.is_cpu for v in values if type(v) is tensor):
            return tuple([v.item() if type(v) is tensor else v for v in values])
    except RuntimeError:  # It holds several.
        pass
    return ()
