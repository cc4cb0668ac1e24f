"""Cuts the timeline's stretches into steps, numbers those, and chooses the ones that are split into phases."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from trackmerge.model.clock import Clock
from trackmerge.timing.parts import BACKWARD, FORWARD, GAP, INFERENCE, LOADING, PAUSE, STEP, Span
from trackmerge.timing.step import Step, Stretch
from trackmerge.timing.stopwatch import Stopwatch

# After the first steps, short ones are split only in the last few of each round. Those lie together, so that
# torch's record of the collectives still has them when they are surveyed.
ALWAYS_SPLIT, _ROUND, _BURST = 500, 64, 6
_SHORT_STEP = 0.2
_NONE: set[Hashable] = set()
_MAX_OPTIMIZERS = 64  # That are remembered beside a newcomer.

# A step, some of its stretches, and whether those are its last.
HandOver = Callable[[Step, list[Stretch], bool], None]


class Steps:
    """A step is over when an optimizer, if there is one, has stepped, and one of the step's spans begins again.

    So a log or a checkpoint after the optimizer still belongs to it. The gap and the loading at its end are the next's.
    """

    def __init__(
        self,
        hand_over: HandOver,
        stopwatch: Stopwatch,
        clock: Clock,
        framework_step: Callable[[], int | None],
    ) -> None:
        self.stretches: list[Stretch] = []  # Those that have not been handed over.
        self.is_split = True
        self.is_brief = False  # It is not split, and an optimizer will end it.
        self.current = Step(clock.precise(), True)
        self.updates = 0
        self.evaluating = False  # Evaluation often has a step axis of its own.
        self._hand_over, self._stopwatch, self._now = hand_over, stopwatch, clock.precise
        self._framework_step, self._by_framework = framework_step, False
        self._lock = threading.RLock()  # Any thread may flush.
        self._entries: set[Hashable] = set()  # Of the current step.
        self._openers: set[Hashable] = set()  # Those of the latest update, before its optimizer stepped.
        self._before_backward: set[Hashable] = set()  # Stands in for those until an optimizer is seen.
        self._counts: dict[object, int] = {}  # The latest update of each optimizer.
        self._ended = self._implied = 0
        self._has_logged = self._hooked = self._is_slow = False
        self._round = 0, self._now()

    def enter(self, span: Span, entry: Hashable, *, may_end: bool) -> None:
        step, trains = self.current, span is FORWARD or span is BACKWARD
        if self._counts:
            is_over = step.stepped and (trains or entry in self._openers)
        else:
            is_over = entry in self._entries and (span is not INFERENCE or entry in self._before_backward)
        # Between hooks a pause is no sign that a step is over, since one may hold several.
        if may_end and is_over and not (span.kind == PAUSE and self._hooked):
            self.end()
            step = self.current
        self._entries.add(entry)
        if span is BACKWARD and not self._counts:
            self._before_backward = set(self._entries)
        if span is INFERENCE:
            self.evaluating = entry not in self._openers
        elif not span.by_hand:
            step.hooked = self._hooked = True
            self.evaluating = False
        elif span.name == STEP and span.kind != PAUSE:
            step.has_block = True
        if (trains or step.step is None) and (number := self._framework_step()) is not None:
            self._by_framework, step.step, step.implied = True, number, False

    def count(self, optimizer: object, *, is_fresh: bool = False) -> None:
        """An optimizer has stepped. It joins the latest update, unless it was part of that already.

        A newcomer with a backward pass of its own trains the next model, if it `is_fresh` or training is under way.
        """
        is_newcomer = optimizer not in self._counts and not self.current.stepped
        takes_over = is_newcomer and (is_fresh or self.updates > 1)
        if takes_over or self._counts.get(optimizer, 0) == self.updates:
            self.updates += 1
            self._openers = set(self._entries)
            if takes_over:  # If the others go on, each of their steps begins an update as before.
                self._counts = dict.fromkeys(list(self._counts)[-_MAX_OPTIMIZERS:], self.updates)
        else:
            self._openers |= self._entries
        self._counts[optimizer] = self.updates
        self.current.stepped = True
        self.current.is_split &= self.is_split
        if self.updates % _ROUND in (0, _ROUND - _BURST) or self.updates == ALWAYS_SPLIT:
            self._plan(self.updates)

    def logged(self, number: int | None) -> None:
        step = self.current
        if self._by_framework or not self._entries or (self.evaluating and self._has_logged):
            return
        if number is None:
            if step.step is None and not self._counts and not self._has_logged:
                # As in `log`, steps that are not given count up from 0.
                step.step, step.implied = self._implied, True
                self._implied += 1
        elif step.step is None or step.implied:
            step.step, step.implied, self._has_logged = number, False, True
        elif number != step.step and not self._counts and not step.hooked:
            self.end()

    @property
    def looks_over(self) -> bool:
        """Whether the current step can be ended without waiting for the next."""
        return self.current.stepped or (self.current.step is not None and not self._counts)

    def end(self, *, last: bool = False) -> None:
        with self._lock:
            step, stretches = self.current, self._take(len(self.stretches) if last else self._own_stretches())
            step.counted = bool(self._counts) and not self._by_framework
            # What follows the last update without one of its own is added to that.
            step.is_rest = last and not (step.hooked or step.has_block)
            step.is_cut = bool(self._counts) and step.hooked and not step.stepped
            step.number = self.updates - (step.stepped or step.is_rest) if step.counted else self._ended
            self._ended += 1
            if not self._counts:
                self._plan(self._ended)
            self.current, self._entries, self._before_backward = (
                Step(self._now(), self.is_split),
                set(),
                _NONE,
            )
            self._hand_over(step, stretches, True)

    def hand_over_piece(self) -> None:
        with self._lock:
            self._hand_over(self.current, self._take(self._own_stretches() or len(self.stretches)), False)

    def _take(self, count: int) -> list[Stretch]:
        taken = self.stretches[:count]
        del self.stretches[:count]
        return taken

    def _own_stretches(self) -> int:
        """How many lie before the gap and the loading at the end. An evaluation keeps the end of its own loader."""
        stretches, count = self.stretches, len(self.stretches)
        while count and (stretches[count - 1].part is GAP or stretches[count - 1].part.span is LOADING):
            count -= 1
        if count and stretches[count - 1].part.span is INFERENCE:
            loaders = (each.site for each in reversed(stretches[:count]) if each.part.span is LOADING)
            site, rest = next(loaders, GAP), stretches[count : count + 2]
            count += 2 * (len(rest) == 2 and rest[1].site == site and self.evaluating)
        return count

    def _plan(self, number: int) -> None:
        """Ranks keep pace with each other, so they choose alike."""
        if number % _ROUND == 0 and number > self._round[0]:
            (since, began), now = self._round, self._now()
            self._is_slow, self._round = now - began >= _SHORT_STEP * (number - since), (number, now)
        is_split = number < ALWAYS_SPLIT or self._is_slow or number % _ROUND >= _ROUND - _BURST
        if is_split != self.is_split:
            self.is_split, self.is_brief = is_split, not is_split and bool(self._counts)
            self._stopwatch.count_collectives(is_split)
