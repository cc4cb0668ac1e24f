"""Folds a rank's calls into cells, one for each key and step, and derives rates from them."""

from __future__ import annotations

import math

from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.notices import FailOpen
from trackmerge.model.records import MAX_USER_KEYS_PER_RANK, UNLABELLED, Key, Op, Scope
from trackmerge.model.run_calls import Place
from trackmerge.rank.calls import Call, Counted, Layout, Signal
from trackmerge.rank.context import Facts
from trackmerge.rank.key_states import MAX_CHARACTERS, KeyState, KeyStates, PreviousCell
from trackmerge.rank.outbox import Cell, Outbox
from trackmerge.rank.recorder import Recorder
from trackmerge.rank.values import Observed

LEFT_BEHIND = 10.0  # A cell that gets nothing for this long, while later steps are logged, is finished.
_VALUES_PER_TURN = 20_000
_TOO_MANY_KEYS = (
    f"one call has over {MAX_USER_KEYS_PER_RANK:,} keys, or over {MAX_CHARACTERS:,} characters in its keys"
)
_TOKENS = "tokens"  # The user's sum that gives the rate of tokens.


class StepAggregator:
    """Turns the recorder's calls into the outbox's cells, on the sender's thread.

    A cell is open while its key stays at one step, and is finished when the key moves on or has long been idle.
    """

    def __init__(self, recorder: Recorder, outbox: Outbox, config: Config, facts: Facts) -> None:
        self._facts = facts
        self.step: int | None = None
        self._recorder, self._outbox = recorder, outbox
        self._every, self._stall_timeout = config.every_n_steps, config.stall_timeout
        self._states = KeyStates(outbox, self._finish)
        self._open: dict[KeyState, None] = {}
        self._rate_source: KeyState | None = None  # The key whose steps give the step rate.
        self._step_time = 0.0
        self._gives_step_rate = True
        self._rates_guard = FailOpen("the calculation of rates")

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
            if not self.fold() and isinstance(call := self._recorder.peek(), Call):
                reason = "a GPU did not deliver them in time"
                self._outbox.drop(self._recorder.take(), reason, call.layout.first_name)

    def seal(self) -> None:
        self._states.seal()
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
        if layout.version is not self._states.version:
            self._look_up(layout)
        scale, label = float(call.weight), None
        if isinstance(step, Counted):
            label = step.iteration + UNLABELLED if step.step is None else step.step
            step = step.iteration
        for series, value in zip(layout.series, call.values, strict=True):
            if series is None:
                self._outbox.drop(1, _TOO_MANY_KEYS, layout.names[-1])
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
                reason = "a weight on the GPU was negative, not finite, or in a graph capture"
                self._outbox.drop(1, reason, series.key.name)
                continue
            self._add(series, series.step + 1 if step is None else step, value, weight, time)
            series.label, series.batches = label, layout.batches
            if call.whole:
                series.sealed = True
                if self._every == 1 and series.open:
                    self._finish(series)
        for queued in call.queued:
            queued.call.places, queued.ready = _places(call), True
        first = layout.series[0] if layout.series else None
        if first and first.key.scope == Scope.USER and (label is None or label >= 0):
            self.step, self._step_time = first.step if label is None else label, time
            if self._facts.counts_from_zero is None or (step is not None and not self._facts.sets_own_steps):
                self._facts.counts_from_zero = step is None

    def _look_up(self, layout: Layout) -> None:
        layout.series = self._states.of_call(layout.keys, keep=self._rate_source)
        layout.version = self._states.version
        if any(key.op == Op.SUM and key.name == _TOKENS for key in layout.keys):
            self._facts.logs_tokens = True

    def _add(self, series: KeyState, step: int, value: float, weight: float, time: float) -> None:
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

    def _begin(self, series: KeyState, slot: int) -> None:
        if series.open:
            self._finish(series)
        if series.slot is not None:
            series.previous = PreviousCell(series.step, series.arrived, series.last_time)
        series.slot, series.visit, series.count = slot, series.visits.add(slot), 0
        series.cells += 1

    def _finish(self, series: KeyState) -> None:
        series.open = False
        del self._open[series]
        self._outbox.cells.append(series.cell())
        if series.key.scope != Scope.USER or series.previous is None:
            return
        if self._rate_source is None or series.cells > 2 * self._rate_source.cells + 2:
            self._rate_source = series
        if series is self._rate_source or series.op == Op.SUM:
            try:
                self._rates(series, series.previous)
            except Exception:
                with self._rates_guard:
                    raise

    def _rates(self, series: KeyState, previous: PreviousCell) -> None:
        steps, pace = series.step - previous.step, series.arrived - previous.arrived
        if series is self._rate_source and steps > 0 and pace > 0 and self._gives_step_rate:
            self._derive(keys.STEP_RATE_KEY, series, steps / pace)
            if not self._facts.timed and (mfu := self._facts.mfu(pace / steps)) is not None:
                self._derive(keys.MFU_KEY, series, mfu)
        name, seconds = keys.rate(series.key.name), series.last_time - previous.left
        # A framework that passes on only every nth batch has left out the others' amounts.
        is_whole = not series.batches or steps * series.batches == series.count
        if series.op == Op.SUM and name != keys.STEP_RATE and is_whole and seconds > 0:
            self._derive(Key(name, Scope.DERIVED, Op.SUM), series, series.value / seconds)

    def _derive(self, key: Key, source: KeyState, value: float) -> None:
        """A rate shares its source's point: when the source is corrected, so is the rate."""
        if source.slot is None:
            return
        rate = self._states.find(key)
        rate.last_time = source.last_time
        if (rate.slot, rate.cells) != (source.slot, source.cells):
            rate.slot, rate.cells, rate.visit = source.slot, source.cells, rate.visits.add(source.slot)
        self._outbox.cells.append(
            (rate.number, 0, rate.visit, rate.slot, source.step, value, 1.0, source.first_time)
        )


def _places(call: Call) -> tuple[Place, ...]:
    """The points to which a call that has just been folded has added."""
    found: dict[tuple[int, int, int, int], list[str]] = {}
    for series in call.layout.series:
        if series and series.count and series.last_time == call.time:
            found.setdefault((series.op, series.slot, series.visit, series.step), []).append(series.key.name)
    return tuple(Place(*place, tuple(names)) for place, names in found.items())


def _combine(op: Op, old: float, new: float) -> float:
    if op == Op.SUM or not (math.isfinite(old) and math.isfinite(new)):
        return old + new  # For a minimum or maximum too, so that an infinity is not hidden.
    return min(old, new) if op == Op.MIN else max(old, new) if op == Op.MAX else new
