"""Folds a rank's calls into cells, one for each key and step, and derives rates from them."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.frames import AxisNote
from trackmerge.model.records import UNLABELLED, WEIGHTED, Key, Op, Scope
from trackmerge.model.visits import Visits
from trackmerge.rank.calls import Call, Counted, Signal
from trackmerge.rank.context import Facts
from trackmerge.rank.outbox import Cell, Outbox
from trackmerge.rank.recorder import Recorder
from trackmerge.rank.values import Observed

LEFT_BEHIND = 10.0  # A cell that gets nothing for this long, while later steps are logged, is finished.
_VALUES_PER_TURN = 20_000
_MAX_AXIS_NOTES = 20_000


class _Earlier(NamedTuple):
    """Where a key's previous cell ended, when the key got to that step, and when it was last logged there."""

    step: int
    arrived: float
    left: float


class _KeyState:
    """One key on this rank, with its latest cell."""

    def __init__(self, key: Key, number: int) -> None:
        self.key, self.number, self.op = key, number, key.op
        self.weighted = key.op in WEIGHTED
        self.visits = Visits()
        self.label: int | None = None  # The step to publish, where `step` is only a count of iterations.
        self.slot: int | None = None
        self.visit = self.count = self.cells = self.batches = 0
        self.step = -1
        self.value = self.total = self.weight = self.first_time = self.last_time = 0.0
        self.open = False
        self.sealed = False  # Another value at this step starts a new point.
        self.arrived = 0.0  # When it was first logged at `step`. Micro-batches may log it there again.
        self.previous: _Earlier | None = None

    def cell(self) -> Cell:
        value = self.total / self.weight if self.count > 1 and self.weighted else self.value
        step = self.step if self.label is None else self.label
        return (self.number, 0, self.visit, self.slot, step, value, self.weight, self.first_time)


class StepAggregator:
    """Turns the recorder's calls into the outbox's cells, on the sender's thread.

    A cell is open while its key stays at one step, and is finished when the key moves on or has long been idle.
    """

    def __init__(self, recorder: Recorder, outbox: Outbox, config: Config, facts: Facts) -> None:
        self._facts = facts
        self.step: int | None = None
        self._recorder, self._outbox = recorder, outbox
        self._every, self._stall_timeout = config.every_n_steps, config.stall_timeout
        self._series: dict[Key, _KeyState] = {}
        self._open: dict[_KeyState, None] = {}
        self._pacer: _KeyState | None = None  # The key whose steps give the step rate.
        self._step_time = 0.0
        self.axis_notes: deque[AxisNote] = deque(maxlen=_MAX_AXIS_NOTES)
        self._gives_step_rate = True

    def fold(self) -> bool:
        """Folds a bounded number of calls, and says whether more are ready."""
        budget = _VALUES_PER_TURN
        while budget > 0 and (entry := self._recorder.peek()) is not None:
            if isinstance(entry, Call) and entry.copies and not all(copy.landed() for copy in entry.copies):
                break
            budget -= self._recorder.take() + 1
            if isinstance(entry, Call):
                self._fold(entry)
            elif entry is Signal.FLUSH:
                self.seal()
            else:
                self._gives_step_rate = entry is Signal.RATE_FROM_LOGS
        self._outbox.pack()
        return budget <= 0

    def abandon(self) -> None:
        """Gives up on values that a stuck device never delivered, and folds the others."""
        while self._recorder.peek():
            if not self.fold() and self._recorder.peek():
                self._outbox.drop(self._recorder.take(), "a GPU did not deliver them in time")

    def seal(self) -> None:
        for series in self._series.values():
            series.sealed = True
        for series in list(self._open):
            self._finish(series)
        self._outbox.pack()

    def expire(self, now: float) -> None:
        for series in list(self._open):
            idle = now - series.last_time
            passed = (
                self.step is not None
                and self._step_time > series.last_time
                and self.step // self._every > series.step // self._every
            )
            if (passed and idle >= LEFT_BEHIND) or idle >= self._stall_timeout:
                self._finish(series)
        self._outbox.pack()

    def open_cells(self) -> list[Cell]:
        return [series.cell() for series in self._open]

    def _fold(self, call: Call) -> None:
        time, step, layout = call.time, call.step, call.layout
        if layout.owner is not self:
            layout.owner, layout.series = self, [self._find(key) for key in layout.keys]
        scale, label = float(call.weight), None
        if isinstance(step, Counted):
            label = step.iteration + UNLABELLED if step.step is None else step.step
            step = step.iteration
        for series, value in zip(layout.series, call.values, strict=True):
            if series is None:
                self._outbox.drop(1, "it has too many keys")
                continue
            weight = scale
            try:
                if type(value) is Observed:
                    weight, value = scale * float(value.weight), value.value
                value = float(value)
            except (OverflowError, TypeError):
                self._recorder.skip(series.key.name, "a number that no float can hold")
                continue
            if not 0 <= weight < math.inf:
                self._outbox.drop(1, "a weight on the GPU was negative, not finite, or in a graph capture")
                continue
            self._add(series, series.step + 1 if step is None else step, value, weight, time)
            series.label, series.batches = label, layout.batches
            if call.whole:
                series.sealed = True
                if self._every == 1 and series.open:
                    self._finish(series)
        if call.axes:
            places = [(each.key.name, each.slot, each.visit) for each in layout.series if each and each.cells]
            self.axis_notes.append(AxisNote(call.axes.row, call.axes.axes, places))
        first = layout.series[0] if layout.series else None
        if first and first.key.scope == Scope.USER:
            self.step, self._step_time = first.step, time

    def _add(self, series: _KeyState, step: int, value: float, weight: float, time: float) -> None:
        slot = step // self._every
        if slot != series.slot or step < series.step or (series.sealed and step == series.step):
            self._begin(series, slot)
        if step != series.step:
            series.arrived = time
        series.step, series.last_time, series.sealed = step, time, False
        if not weight:
            return
        if not series.count:
            series.value, series.total, series.weight = value, value * weight, weight
            series.first_time = time
        elif series.weighted:
            series.total += value * weight
            series.weight += weight
        else:
            series.value = _combine(series.op, series.value, value)
        series.count += 1
        if not series.open:
            series.open = True
            self._open[series] = None

    def _begin(self, series: _KeyState, slot: int) -> None:
        if series.open:
            self._finish(series)
        if series.slot is not None:
            series.previous = _Earlier(series.step, series.arrived, series.last_time)
        series.slot, series.visit, series.count = slot, series.visits.add(slot), 0
        series.cells += 1

    def _finish(self, series: _KeyState) -> None:
        series.open = False
        del self._open[series]
        self._outbox.cells.append(series.cell())
        if series.key.scope != Scope.USER or series.previous is None:
            return
        if self._pacer is None or series.cells > 2 * self._pacer.cells + 2:
            self._pacer = series
        if series is self._pacer or series.op == Op.SUM:
            self._rates(series, series.previous)

    def _rates(self, series: _KeyState, previous: _Earlier) -> None:
        steps, pace = series.step - previous.step, series.arrived - previous.arrived
        if series is self._pacer and steps > 0 and pace > 0 and self._gives_step_rate:
            self._derive(keys.STEP_RATE_KEY, series, steps / pace)
            if not self._facts.timed and (mfu := self._facts.mfu(pace / steps)) is not None:
                self._derive(keys.MFU_KEY, series, mfu)
        name, seconds = keys.rate(series.key.name), series.last_time - previous.left
        # A framework that passes on every nth batch has left out the others, which are taken to be alike.
        scale = steps * series.batches / series.count if series.batches else 1
        if series.op == Op.SUM and name != keys.STEP_RATE and scale > 0 and seconds > 0:
            self._derive(Key(name, Scope.DERIVED, Op.SUM), series, series.value * scale / seconds)

    def _derive(self, key: Key, source: _KeyState, value: float) -> None:
        """A rate shares its source's point: when the source is corrected, so is the rate."""
        if (rate := self._find(key)) is None or source.slot is None:
            return
        if (rate.slot, rate.cells) != (source.slot, source.cells):
            rate.slot, rate.cells, rate.visit = source.slot, source.cells, rate.visits.add(source.slot)
        self._outbox.cells.append(
            (rate.number, 0, rate.visit, rate.slot, source.step, value, 1.0, source.first_time)
        )

    def _find(self, key: Key) -> _KeyState | None:
        if key not in self._series and key.op == Op.SUM and keys.rate(key.name) == keys.TOKEN_RATE_KEY.name:
            self._facts.logs_tokens = True
        if key not in self._series and (number := self._outbox.number(key)) is not None:
            self._series[key] = _KeyState(key, number)
        return self._series.get(key)


def _combine(op: Op, old: float, new: float) -> float:
    if op == Op.SUM or not (math.isfinite(old) and math.isfinite(new)):
        return old + new  # For a minimum or maximum too, so that an infinity is not hidden.
    return min(old, new) if op == Op.MIN else max(old, new) if op == Op.MAX else new
