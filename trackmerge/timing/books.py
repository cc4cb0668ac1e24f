"""Holds each step until all about it is known, and then records its times."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable

import msgspec

from trackmerge.model import keys
from trackmerge.model.records import Op
from trackmerge.rank.calls import Counted, Signal
from trackmerge.rank.context import RankContext
from trackmerge.timing.adding import Adder
from trackmerge.timing.collector import Collector
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.inference import Inferences, Runs
from trackmerge.timing.losses import LossWatch
from trackmerge.timing.parts import STEP
from trackmerge.timing.stacks import Stacks
from trackmerge.timing.step import Step, Stretch
from trackmerge.timing.step_aligner import StepAligner
from trackmerge.timing.steps import ALWAYS_SPLIT
from trackmerge.timing.stopwatch import Stopwatch
from trackmerge.timing.surveyor import LEAST_STRIDE

# Later steps are worked off several at a time, which costs far less than one by one. That is also done soon after each
# step at which a survey may be due, so that the ranks take theirs together.
_INTERVAL, _AFTER_SURVEYED = 1.0, 2
_CODE_INTERVAL, _LATER_CODE_INTERVAL = 1.0, 5.0
_MAX_UNDECIDED = 16  # Pieces. Beyond this, inferences are judged by what is known so far.

_phase_key = functools.lru_cache(1_024)(keys.phase_key)


class _Piece(msgspec.Struct):
    """Stretches of one step."""

    step: Step
    stretches: list[Stretch]
    is_last: bool
    number: int
    runs: Runs = {}


class Books:
    """A piece waits for the device to pass it, and then for later steps to show what its inferences were."""

    def __init__(
        self, context: RankContext, stopwatch: Stopwatch, stacks: Stacks, guard: TimingGuard
    ) -> None:
        self.adder = Adder(context, stopwatch)
        self.on_end: Callable[[Step, bool], None] = lambda step, ask_device: None
        self.may_ask_device: Callable[[], bool] = lambda: True
        self.in_background: deque[tuple[str, float]] = deque(maxlen=100_000)  # Other threads' blocks, in ms.
        self._context, self._stopwatch, self._stacks, self._guard = context, stopwatch, stacks, guard
        self._now, self._collector = context.clock.precise, Collector()
        self._inferences, self._losses = Inferences(), LossWatch(context.reports)
        self.aligner = StepAligner(self._record, context.clock)
        self._on_device: deque[_Piece] = deque()
        self._undecided: deque[_Piece] = deque()
        self._lock = threading.Lock()
        self._number, self._added_until = 0, 0.0
        self._collected = self._code_given = -math.inf
        self._gives_rate = False

    def take(self, step: Step, stretches: list[Stretch], is_last: bool) -> None:
        if is_last:
            step.ended = stretches[-1].ended if stretches else step.began
            self._number = step.number
            while self.in_background:
                name, ms = self.in_background.popleft()
                step.blocks[name] = step.blocks.get(name, 0.0) + ms
        self._on_device.append(_Piece(step, stretches, is_last, self._number + (not is_last)))
        is_due = step.number < ALWAYS_SPLIT or step.number % LEAST_STRIDE == _AFTER_SURVEYED
        if is_due or not is_last or self._now() - self._collected > _INTERVAL:
            self._collect()

    def give_rate(self) -> None:
        """Hooks count the steps, so the logs no longer give their rate."""
        if not self._gives_rate:
            self._gives_rate = True
            self._context.recorder.signal(Signal.RATE_FROM_TIMERS)

    def flush(self, patience: float = 0.0, *, last: bool = False) -> None:
        """Records all that the device has passed. What it has not passed by the `last` call never becomes values."""
        deadline = time.monotonic() + patience
        while (
            not self._collect(flush=True, last=last) and self.may_ask_device() and time.monotonic() < deadline
        ):
            time.sleep(0.002)

    def close(self) -> None:
        self._collector.remove()

    def _collect(self, *, flush: bool = False, last: bool = False) -> bool:
        """Says whether nothing is left on the device."""
        if not self._lock.acquire(blocking=False):  # A signal handler may have interrupted this very thread.
            return False
        try:
            self._collected, ask_device = self._now(), self.may_ask_device()
            on_device, undecided = self._on_device, self._undecided
            while on_device and self._stopwatch.read(on_device[0].stretches, ask_device=ask_device):
                undecided.append(piece := on_device.popleft())
                self._stacks.hand_out(piece.stretches)
                piece.runs = self._inferences.see(piece.number, piece.stretches)
            hurry = last or len(undecided) > _MAX_UNDECIDED
            while undecided and (
                hurry or not undecided[0].runs or self._inferences.is_known(undecided[0].runs)
            ):
                self._add(undecided.popleft(), ask_device)
            if flush:
                self.aligner.flush()
            if ask_device:
                self._losses.copy(self._collected, at_once=flush)
            interval = _CODE_INTERVAL if self._number < ALWAYS_SPLIT else _LATER_CODE_INTERVAL
            if flush or self._collected - self._code_given > interval:
                self._code_given, self._context.reports.code = self._collected, self.adder.ledger.largest()
            return not on_device
        finally:
            self._lock.release()

    def _add(self, piece: _Piece, ask_device: bool) -> None:
        step, stretches = piece.step, piece.stretches
        if piece.runs:
            stretches = self._inferences.label(stretches, piece.runs)
        elif step.is_split:
            self._inferences.note_loaders(stretches)
        self.adder.add(step, stretches)
        if piece.is_last and step.is_split:
            step.collecting = self._collector.take(self._added_until, step.ended)
        self._added_until = step.ended if piece.is_last else self._added_until
        if piece.is_last and (step.hooked or step.has_block or step.blocks or step.times()):
            try:
                self.on_end(step, ask_device)
            except Exception:
                with self._guard.minor:
                    raise
            self.aligner.add(step)

    def _record(self, step: Step, number: int | None, count: int | None) -> None:
        times, facts, clock = step.times(), self._context.facts, self._context.clock
        named = {_phase_key(name): ms for name, ms in times.items()}
        if step.hooked and step.stepped and (seconds := times[STEP] / 1000) > 0:
            named[keys.STEP_RATE_KEY] = 1 / (seconds + step.paused / 1000)
            try:
                if (mfu := facts.mfu(seconds, step.flops)) is not None:
                    named[keys.MFU_KEY] = mfu
            except Exception:
                with self._guard.minor:
                    raise
            if step.tokens and not facts.logs_tokens:
                named[keys.TOKEN_RATE_KEY] = step.tokens / seconds
        if step.losses:
            self._losses.add(step.losses, number, count)
            step.losses = []
        if step.values:
            place = number if count is None else Counted(count, number)
            self._context.recorder.record_any(step.values, place, 1.0, Op.MEAN, whole=True)
            step.values = {}
        if named:
            self._context.recorder.record_times(
                named, number, count, clock.wall() - (self._now() - step.ended)
            )
