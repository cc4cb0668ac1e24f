"""Puts measured times on the user's step axis.

Each `Step` record is one *iteration* of the loop. One in which the user logged has that step, and the others are
placed by their distance from those. Once an optimizer is seen to step, iterations are *counted*: they carry its
count, which all ranks share even when only one of them logs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trackmerge.model.clock import Clock
from trackmerge.timing.step import Step

# How long iterations wait for a log that places them.
_HOLD_SECONDS = 30.0
_HOLD_ITERATIONS = 128

# An iteration, the user's step if it is known, and the optimizer's count if there is one.
Emit = Callable[[Step, int | None, int | None], None]


class _Anchor(NamedTuple):
    """An iteration in which the user logged, and the step that they gave."""

    number: int
    step: int


class _Stride(NamedTuple):
    """So many steps pass in so many iterations."""

    steps: int = 1
    iterations: int = 1


class StepAligner:
    """Holds iterations back until a log shows their steps, and then emits each one once, in order."""

    def __init__(self, emit: Emit, clock: Clock) -> None:
        self._emit, self._now = emit, clock.precise
        self._held: list[Step] = []
        self._summing: Step | None = None
        self._anchor: _Anchor | None = None  # The latest.
        self._stride = _Stride()
        self._counted = self._waited = self._gave_up = False
        self._first: int | None = None

    def expect(self, first: int | None, *, from_logs: bool) -> None:
        """Until a log says otherwise, steps count from `first`. Only `from_logs` is it worth waiting for one."""
        self._first = first
        if not self._counted:
            self._waited = not from_logs

    def add(self, iteration: Step) -> None:
        if iteration.counted != self._counted:
            self._change_numbering(iteration)
        if (
            self._anchor is None
            and self._waited
            and iteration.counted
            and (iteration.step or 0) < iteration.number // 2
        ):
            iteration.step = None  # Times are on the optimizer's count already, and this log counts epochs.
        held = self._held
        if held and held[-1].number == iteration.number:
            held[-1].absorb(iteration)
        else:
            held.append(iteration)
        overdue = len(held) > _HOLD_ITERATIONS or self._now() - held[0].began > _HOLD_SECONDS
        # A second optimizer may still add to the newest count.
        self._release(len(held) - self._counted, overdue)

    def flush(self) -> None:
        self._release(len(self._held), True)
        self._finish()

    def _change_numbering(self, iteration: Step) -> None:
        steps = {held.step for held in (*self._held, iteration) if held.step is not None and not held.implied}
        if iteration.counted and len(steps) <= 1:
            # These were the micro-batches of the first step.
            for held in self._held:
                iteration.absorb(held)
            iteration.step = min(steps, default=None)
            self._held = []
        if self._held or self._summing:
            self.flush()
        self._counted, self._anchor, self._stride = iteration.counted, None, _Stride()

    def _release(self, count: int, overdue: bool) -> None:
        iterations = self._held[:count]
        logged = [
            _Anchor(iteration.number, iteration.step)
            for iteration in iterations
            if iteration.step is not None
        ]
        if self._anchor is None and logged:
            steps = {
                iteration.step for iteration in iterations if not (iteration.implied and iteration.hooked)
            } - {None}
            if len(steps) < 2 and not (self._counted or overdue):
                return  # These iterations may be micro-batches or steps. An optimizer or a second step will tell.
            self._first_anchor(logged)
        done = 0
        for index, iteration in enumerate(iterations):
            if iteration.step is not None and self._anchor and iteration.step < self._anchor.step:
                # The steps may begin anew, or this log may be on another axis. The next one tells.
                following = next(
                    (each.step for each in self._held[index + 1 :] if each.step is not None), None
                )
                if following is None and not overdue:
                    del self._held[:done]
                    return
                if following is not None and following > self._anchor.step:
                    iteration.step = None
            if iteration.step is not None:
                self._reach(iteration.number, iteration.step, iterations[done:index])
                self._place(iteration, iteration.step)
                done = index + 1
        self._gave_up |= overdue and bool(iterations)
        self._waited |= self._gave_up
        if (
            overdue
            or (self._counted and (self._anchor or self._waited))
            or (self._gave_up and not self._anchor)
        ):
            for iteration in iterations[done:]:
                self._place(iteration, self._reckon(iteration.number))
            done = len(iterations)
        del self._held[:done]

    def _first_anchor(self, logged: list[_Anchor]) -> None:
        self._anchor = logged[0]
        if len(logged) > 1 and logged[1].step >= logged[0].step:
            self._stride = _Stride(logged[1].step - logged[0].step, logged[1].number - logged[0].number)
        elif not (self._counted or self._gave_up):
            self._stride = _Stride(0, 1)

    def _reach(self, number: int, step: int, between: list[Step]) -> None:
        """Places the iterations that led up to a log."""
        before = self._anchor or _Anchor(number, step)
        if number > before.number and step >= before.step:
            self._stride = _Stride(step - before.step, number - before.number)
        self._anchor = _Anchor(number, step)
        for iteration in between:
            self._place(iteration, self._reckon(iteration.number))

    def _reckon(self, number: int) -> int | None:
        if self._anchor is None:
            return None if self._first is None else self._first + number
        (known, step), (steps, iterations) = self._anchor, self._stride
        if number > known and not steps:
            steps = iterations = 1
        return max(step - (known - number) * steps // iterations, min(step, 0))

    def _place(self, iteration: Step, step: int | None) -> None:
        if iteration.counted:
            self._emit(iteration, step, iteration.number)
            return
        iteration.step = iteration.placed = iteration.number if step is None else step
        if self._summing and self._summing.step == iteration.step:
            self._summing.absorb(iteration)
        else:
            self._finish()
            self._summing = iteration

    def _finish(self) -> None:
        iteration, self._summing = self._summing, None
        if iteration:
            self._emit(iteration, iteration.step, None)
