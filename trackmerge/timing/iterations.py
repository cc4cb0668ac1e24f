"""Cuts the training loop into iterations, and adds up each iteration's spans once the device has passed them."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from trackmerge.model import keys
from trackmerge.rank.calls import Signal
from trackmerge.rank.context import RankContext
from trackmerge.timing import stopwatch
from trackmerge.timing.collector import Collector
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.parts import EVALUATION, PAUSE, Label, Part
from trackmerge.timing.step_aligner import Iteration, StepAligner
from trackmerge.timing.stopwatch import Moment

_MAX_WAITING = 2_000
_MAX_MARKS = 5_000

_phase_key = functools.lru_cache(1_024)(keys.phase_key)


class _Span(NamedTuple):
    """Time that is added to `totals` once the device has passed both ends."""

    totals: tuple[tuple[dict[Any, float], Any, float], ...]  # Each table, the key in it, and a factor.
    start: Moment
    end: Moment
    at_most: tuple[Moment, Moment] | None = None


class Iterations:
    """An iteration ends when one of its phases begins again, and an optimizer, if there is one, has stepped."""

    def __init__(
        self, context: RankContext, framework_step: Callable[[], int | None], guard: TimingGuard
    ) -> None:
        self._guard = guard
        self.hooked = False  # Hooks time the whole step.
        self.on_end: Callable[[Iteration, bool], None] = lambda iteration, ask_device: None
        self._facts, self._collector = context.facts, Collector()
        self.evaluating = False  # Evaluation often has a step axis of its own.
        self._lock = threading.RLock()
        self._recorder, self._now = context.recorder, context.clock.precise
        self._framework_step = framework_step
        self._aligner = StepAligner(self._record, context.clock)
        self._current = Iteration(self._now())
        self._waiting: deque[_Span | Iteration] = deque()
        self._counts: dict[object, int] = {}
        self._pauses: dict[str, float] = {}  # Since the last update.
        self.updates = self._ended = self._implied = 0
        self._last_logged: int | None = None
        self._by_framework = self._collecting = self._gives_rate = False

    @property
    def counted(self) -> bool:
        return bool(self._counts)

    def enter(self, phase: str, *, by_hand: bool = False, may_end: bool = True) -> None:
        with self._lock:
            # A hook that fires inside a block of its own name is no repeat.
            entry = (phase, by_hand)
            if may_end and entry in self._current.entered and (self._current.stepped or not self._counts):
                self._end()
            self._current.entered.add(entry)
            if self._current.step is None or not by_hand:
                self._ask_framework()

    def note_work(self, flops: float, tokens: float) -> None:
        """A framework says what the step that has just ended has done."""
        self._current.flops, self._current.tokens = flops, tokens

    def note_averaging(self) -> None:
        self._current.averaged = True

    def split(self, start: Moment, end: Moment, loading: tuple[Moment, Moment]) -> None:
        """Adds a span that holds both waiting and loading, taking the loading to be as long as an earlier one."""
        with self._lock:
            self.add_part("sync", Label(), start, end)
            totals = self._current.by_hooks
            self._add(_Span(((totals, "data", 1.0), (totals, "sync", -1.0)), start, end, loading))

    def add_block(self, name: str, start: Moment, end: Moment, *, pause_in: list[str] | None = None) -> None:
        """A pause takes its time out of the blocks `pause_in`."""
        with self._lock:
            totals = self._current.by_hand
            more = [(totals, block, -1.0) for block in pause_in or ()]
            more += [] if pause_in is None else [(self._pauses, name, 1.0)]
            self._add(_Span(((totals, name, 1.0), *more), start, end))

    def add_part(self, phase: str, label: Label, start: Moment, end: Moment) -> None:
        """Adds a stretch of the training thread's time. A block's own key gets its time from `add_block`."""
        part, shares = _accounts(phase, label, self.hooked)
        with self._lock:
            current = self._current
            if part and len(current.marks) < _MAX_MARKS:
                current.marks.append((start.host, end.host, part, max(end.issued - start.issued, 0)))
            if part and start.pool is None:  # This is `_add` written out for the host's clock.
                elapsed = (end.host - start.host) * 1000
                for table, key in shares:
                    totals = getattr(current, table)
                    totals[key] = totals.get(key, 0.0) + elapsed
            elif part:
                self._add(
                    _Span(tuple((getattr(current, table), key, 1.0) for table, key in shares), start, end)
                )
            elif label.kind != PAUSE:
                self._add(_Span(((current.by_hand, phase, 1.0), (self._pauses, phase, 1.0)), start, end))

    def close(self) -> None:
        self._collector.remove()

    def _add(self, span: _Span) -> None:
        if span.start.pool is None or span.end.pool is None:
            _add_up(span, False)
        else:
            self._waiting.append(span)
            if len(self._waiting) > _MAX_WAITING:
                self._collect()

    def count(self, optimizer: object) -> None:
        """An optimizer has stepped. It joins the latest update, unless it was part of that already."""
        if self._counts.get(optimizer, 0) == self.updates:
            self.updates += 1
            self._current.pauses, self._pauses = self._pauses, {}
        self._counts[optimizer] = self.updates
        self._current.stepped = True
        self._current.collecting += self._collector.take()
        gives_rate = self._current.hooked and not self._by_framework
        if gives_rate != self._gives_rate:
            self._gives_rate = gives_rate
            self._recorder.signal(Signal.RATE_FROM_TIMERS if gives_rate else Signal.RATE_FROM_LOGS)

    def logged(self, step: int | None) -> None:
        with self._lock:
            iteration = self._current
            if (
                self._by_framework
                or not iteration.entered
                or (self.evaluating and self._last_logged is not None)
            ):
                return
            if step is None:
                if iteration.step is None and not self._counts and self._last_logged is None:
                    # As in `log`, steps that are not given count up from 0.
                    iteration.step, iteration.implied = self._implied, True
                    self._implied += 1
            elif iteration.step is None or iteration.implied:
                iteration.step, iteration.implied, self._last_logged = step, False, step
            elif step != iteration.step and not self._counts and not iteration.hooked:
                self._end()

    def flush(self, *, patience: float = 0.0, ask_device: bool = True, everything: bool = False) -> None:
        """Records the iterations that are over. With `everything`, the current one is."""
        with self._lock:
            if self._collecting:  # A signal handler has interrupted this very thread.
                return
            if everything or self._current.stepped or (self._current.step is not None and not self._counts):
                self._end(ask_device)
            deadline = time.monotonic() + patience
            while not self._collect(ask_device) and ask_device and time.monotonic() < deadline:
                time.sleep(0.002)
            if everything:
                # The device has yet to pass these, or this thread may not ask it. They never became values.
                self._waiting.clear()
            self._aligner.flush()

    def _ask_framework(self) -> None:
        if (step := self._framework_step()) is not None:
            self._by_framework, self._current.step, self._current.implied = True, step, False

    def _end(self, ask_device: bool = True) -> None:
        iteration, self._current = self._current, Iteration(self._now())
        if not iteration.entered and not iteration.by_hand:
            return
        iteration.counted = bool(self._counts) and not self._by_framework
        iteration.number = self.updates - iteration.stepped if iteration.counted else self._ended
        if not self._counts:
            iteration.collecting += self._collector.take()
        self._ended += 1
        self._waiting.append(iteration)
        self._collect(ask_device)

    def _collect(self, ask_device: bool = True) -> bool:
        """Says whether nothing is left on the device."""
        waiting, self._collecting = self._waiting, True
        try:
            while waiting and (isinstance(entry := waiting[0], Iteration) or _add_up(entry, ask_device)):
                waiting.popleft()
                if isinstance(entry, Iteration):
                    self._aligner.add(entry)
                    try:
                        self.on_end(entry, ask_device)
                    except Exception:
                        with self._guard.minor:
                            raise
        finally:
            self._collecting = False
        return not waiting

    def _record(self, iteration: Iteration, step: int | None, count: int | None) -> None:
        times = iteration.times()
        named = {_phase_key(phase): value for phase, value in times.items()}
        if count is not None and self._gives_rate and times.get("step"):
            named[keys.STEP_RATE_KEY] = 1000 / (times["step"] + sum(iteration.pauses.values()))
        if self.hooked and (seconds := times.get("step", 0.0) / 1000) > 0 and iteration.stepped:
            try:
                if (mfu := self._facts.mfu(seconds, iteration.flops)) is not None:
                    named[keys.MFU_KEY] = mfu
            except Exception:
                with self._guard.minor:
                    raise
            if iteration.tokens and not self._facts.logs_tokens:
                named[keys.TOKEN_RATE_KEY] = iteration.tokens / seconds
        if named:
            self._recorder.record_times(named, step, count)


@functools.lru_cache(4_096)
def _accounts(phase: str, label: Label, hooked: bool) -> tuple[Part | None, list[tuple[str, object]]]:
    """The part of a step that such a stretch is, if any, and the iteration's tables and keys that get its time."""
    if phase == EVALUATION or label.kind == PAUSE:
        return None, []
    part = Part(label.block or phase, label.phase or phase, label.kind, phase == "data" and not label.block)
    shares: list[tuple[str, object]] = [("parts", part)]
    shares += [("by_hooks", "" if label.phase else phase)] if hooked else []
    return part, shares + ([("by_hand", "data")] if label.loading else [])


def _add_up(span: _Span, ask_device: bool) -> bool:
    elapsed = stopwatch.milliseconds(span.start, span.end, ask_device=ask_device)
    most = stopwatch.milliseconds(*span.at_most, ask_device=ask_device) if span.at_most else elapsed
    if elapsed is None or most is None:
        return False
    for totals, key, factor in span.totals:
        totals[key] = totals.get(key, 0.0) + factor * min(elapsed, most)
    return True
