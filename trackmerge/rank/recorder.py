"""The training thread's side of `log`: check, copy, append. It does no I/O, and waits for nothing."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from operator import attrgetter, countOf
from typing import Any, NamedTuple

import numpy as np

from trackmerge.probes.cuda import Devices
from trackmerge.rank.staging import STAGING, Copy
from trackmerge.rank.values import Reader, Unreadable, flatten, read_step
from trackmerge.records import Key, Op, Scope

logger = logging.getLogger(__name__)

OPS = {"mean": Op.MEAN, "sum": Op.SUM, "min": Op.MIN, "max": Op.MAX}
_PLAIN = frozenset((float, int, bool))
_NUMBERS = _PLAIN | {np.float64, np.float32, np.int64, np.int32}
_INFINITY = math.inf
_is_cpu = attrgetter("is_cpu")
_CALL_COST = 4  # What a call takes in memory, counted in values.
_MAX_LAYOUTS = 1_000
_MAX_WARNINGS = 100

# time, step, keys, values, weight, whole, copies. With `keys` None, the call is a flush.
# `whole` marks values that a framework has already reduced over time: each call is then one point.
Call = tuple[float, "int | Counted | None", "Layout | None", Any, Any, bool, list[Copy] | None]


class Counted(NamedTuple):
    """An iteration's number, which all ranks agree on, and the user's step for it if this rank knows it."""

    iteration: int
    step: int | None


class Layout:
    """The keys of a call, checked once. `series` is the folder's own cache."""

    __slots__ = ("batches", "folder", "keys", "plain", "series")

    def __init__(self, names: tuple[str, ...], scope: Scope, op: Op) -> None:
        self.keys = [Key(name, scope, op) for name in names]
        self.plain = True  # The last call had only Python numbers.
        self.batches = 0  # A step's batches, if the values are one batch's and not all since the last call.
        self.folder: object = None
        self.series: list[Any] = []


class Recorder:
    def __init__(self, limit: int) -> None:
        self.calls: deque[Call] = deque()
        self.dropped = 0
        self.progressed: float | None = None  # When a value or a timed phase last came.
        self.phase = ""
        self.model = 0
        self.counts_steps = False  # The timers count the optimizer's steps, and so give the step rate.
        self.devices = Devices()
        self.devices_due = False  # The sampler asks for a fresh look at the current device.
        self.on_log: Callable[[int | None], None] | None = None
        # Offered each value that is no number. Says whether it has been dealt with.
        self.pass_through: Callable[[str, Any, int | None], bool] = lambda key, value, step: False
        self._limit = limit
        self._added = self._taken = 0  # In values. Each has one writing thread.
        self._layouts: dict[object, Layout] = {}
        self._warned: set[str] = set()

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
            and 0 <= weight < _INFINITY
            and (
                (layout.plain and _PLAIN.issuperset(map(type, values)))
                or (values := _scalars(values, layout))
            )
        ):
            return self.record_any(metrics, step, weight, OPS[reduce])
        if self.devices_due or self._added - self._taken >= self._limit:
            return self._append(step, layout, values, weight if reduce == "mean" else 1.0, False, None)
        # The rest is `_append` written out, to save two calls.
        now = self.progressed = time.time()
        self._added += len(values) + _CALL_COST
        self.calls.append((now, step, layout, values, weight if reduce == "mean" else 1.0, False, None))
        return self.on_log(step) if self.on_log else None

    def record_any(
        self,
        metrics: Mapping[str, Any],
        step: Any,
        weight: Any,
        op: Op,
        *,
        scope: Scope = Scope.USER,
        whole: bool = False,
        batches: int = 0,
        remember_as: str | None = None,
    ) -> None:
        step = None if step is None else read_step(step)
        reader = Reader(weight, op)
        read, others = {}, []
        for name, value in flatten(metrics):
            try:
                read[name] = reader.read(name, value)
            except Unreadable as reason:
                others.append((name, value, reason))
        for name, value, why in others:
            if not self.pass_through(name, value, step):
                self.skip(name, str(why))
        names = tuple(read)
        layout = self._layout((op, scope, names, batches), names, scope, op)
        layout.batches = batches
        if remember_as and names == tuple(metrics):
            self._layouts[remember_as, names] = layout
        if reader.waiting and self._added - self._taken >= self._limit:
            self.dropped += len(names)
            return None
        copies = STAGING.copy(reader.waiting) if reader.waiting else None
        return self._append(
            step, layout, tuple(read.values()), reader.weight, whole, copies, scope == Scope.USER
        )

    def record_times(self, times: dict[str, float], step: int | None, count: int | None) -> None:
        """One iteration's phases. With a `count`, they merge by that and are published at `step`."""
        names = tuple(times)
        layout = self._layout((Op.MEAN, Scope.DERIVED, names), names, Scope.DERIVED, Op.MEAN)
        place = step if count is None else Counted(count, step)
        self._queue((time.time(), place, layout, tuple(times.values()), 1.0, True, None))

    def flush(self) -> None:
        self._added += _CALL_COST
        self.calls.append((time.time(), None, None, (), 1.0, False, None))

    def take(self) -> Call:
        call = self.calls.popleft()
        self._taken += len(call[3]) + _CALL_COST
        return call

    def clear(self) -> None:
        self.calls.clear()
        self._taken = self._added

    def skip(self, name: str, reason: str) -> None:
        if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            logger.warning("trackmerge: %r is skipped, because it is %s.", name, reason)

    def _append(
        self,
        step: int | None,
        layout: Layout,
        values: Any,
        weight: Any,
        whole: bool,
        copies: list[Copy] | None,
        by_user: bool = True,
    ) -> None:
        now = self.progressed = time.time()
        self._queue((now, step, layout, values, weight, whole, copies))
        if self.devices_due:
            self.devices_due = False
            self.devices.note()
        if self.on_log and by_user:
            self.on_log(step)

    def _queue(self, call: Call) -> None:
        # A call with copies had room when they were queued, and they must be read to free their memory.
        if self._added - self._taken < self._limit or call[6]:
            self._added += len(call[3]) + _CALL_COST
            self.calls.append(call)
        else:
            self.dropped += len(call[3])

    def _layout(self, identity: object, names: tuple[str, ...], scope: Scope, op: Op) -> Layout:
        if identity not in self._layouts and len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        return self._layouts.get(identity) or self._layouts.setdefault(identity, Layout(names, scope, op))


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
