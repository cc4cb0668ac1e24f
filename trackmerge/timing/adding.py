"""Adds stretches of time to their step, to the start-up, and to the functions that ran in them."""

from __future__ import annotations

from trackmerge.model import keys
from trackmerge.rank.context import RankContext
from trackmerge.timing.ledger import Ledger
from trackmerge.timing.parts import CHECKPOINT, EVALUATION, GAP, GENERATING, OTHER, PAUSE, UNSPLIT, WAIT
from trackmerge.timing.step import Amount, Column, Step, Stretch
from trackmerge.timing.stopwatch import Stopwatch

_MAX_MARKS = 5_000
_MAX_SAMPLES = 256  # In one column of one step.
_MEMORY = 0.99  # What is left of the earlier gaps' weight after each new one.
_LONG_GAP_MS = 1_000.0  # No launch queue holds that much work of short steps.
_MOSTLY = 0.75


class Adder:
    """Takes stretches in order, once the device has passed them and no inference is left among them."""

    def __init__(self, context: RankContext, stopwatch: Stopwatch) -> None:
        self.ledger = Ledger()
        self.is_instrumented = False
        self._activity = context.activity
        # Only a process's first steps have a start-up. A framework's later stage has none.
        self._is_first = context.activity.startup is None
        self._startup = context.clock.wall() - context.activity.wrapped
        self._has_begun = self._has_met = self._has_unsplit = False
        self._stopwatch = stopwatch
        # Of the gaps in recent steps that were split: their time on the host, and how much of it the device was idle.
        self._in_gaps = self._idle = 0.0

    def add(self, step: Step, stretches: list[Stretch]) -> None:
        if not (self._has_begun and self._has_met):
            stretches = self._without_startup(step, stretches)
        # A block named `step` with no phases inside is compute.
        has_phases = step.hooked or any(each.part.computes for each in stretches)
        is_timed = self.is_instrumented or step.has_block
        phases, blocks, following = step.phases, step.blocks, ""
        for stretch in reversed(stretches):
            part, ms = stretch.part, stretch.ms
            for name in part.blocks:
                blocks[name] = blocks.get(name, 0.0) + ms
            if part.kind == PAUSE:
                self._add_pause(step, stretch)
                continue
            phase, counts = part.phase, part.in_step_block or not (step.has_block or step.is_rest)
            if part is UNSPLIT:
                self._add_unsplit(stretch)
            elif (
                part.computes
                or part.kind == WAIT
                or (part.in_step_block and phase == OTHER and not has_phases)
            ):
                stretch.host = 0.0
            elif phase != OTHER or part.span is GENERATING:
                stretch.host = ms
                self._activity.loader |= phase == "data"
                self.ledger.add(stretch, phase, part.name, may_compute=False)
            elif is_timed:
                if step.is_split and part is GAP:
                    self._in_gaps = _MEMORY * self._in_gaps + 1000 * (stretch.ended - stretch.began)
                    self._idle = _MEMORY * self._idle + stretch.host
                where = None if self._has_unsplit and part is GAP else (part.name, following)
                self.ledger.add(stretch, OTHER, where, may_compute=True)
            else:
                stretch.host = 0.0  # Blocks alone do not tell compute from the rest.
            if phase != OTHER or counts:
                phases[phase] = phases.get(phase, 0.0) + ms
                step.host += stretch.host if phase == OTHER else 0.0
            if step.is_split:
                name = keys.gap_before(following) if part is GAP else part.name
                _note(step, stretch, Column(name, phase, part.kind))
            following = part.name

    def _add_unsplit(self, stretch: Stretch) -> None:
        """No event shows whether the device was idle in these gaps, so it is taken to be as in the split steps."""
        self._has_unsplit = True
        if self._stopwatch.has_device and stretch.host < _LONG_GAP_MS:
            share = self._idle / self._in_gaps if self._in_gaps else 0.0
            stretch.host *= share
            stretch.samples = stretch.samples if share >= _MOSTLY else ()
        self.ledger.add(stretch, OTHER, None, may_compute=True)

    def _add_pause(self, step: Step, stretch: Stretch) -> None:
        if name := stretch.part.pause:
            step.blocks[name] = step.blocks.get(name, 0.0) + stretch.ms
            step.paused, stretch.host = step.paused + stretch.ms, stretch.ms
            self.ledger.add(
                stretch, name if name in (EVALUATION, CHECKPOINT) else OTHER, name, may_compute=False
            )

    def _without_startup(self, step: Step, stretches: list[Stretch]) -> list[Stretch]:
        """Start-up is the gaps before training begins, and the wait when the ranks first meet."""
        meets = not self._has_met and step.hooked and any(each.issued for each in stretches)
        kept = []
        for stretch in stretches:
            part = stretch.part
            is_work = part is not GAP and part.kind != PAUSE
            self._has_begun |= is_work and (
                part.computes or part.in_step_block or part.span is GENERATING or not self.is_instrumented
            )
            waits = meets and part.kind != PAUSE and (part.name == "sync" or (part is GAP and stretch.issued))
            if waits or (part is GAP and not self._has_begun):
                self._startup += stretch.ms / 1000
                step.phases.setdefault(part.phase, 0.0)
            else:
                kept.append(stretch)
        # A rank that has met no other in its first steps is alone, or meets them in its own way.
        self._has_met |= meets or (step.stepped and self._has_begun)
        if self._has_begun and self._is_first:
            self._activity.startup = self._startup
        return kept


def _note(step: Step, stretch: Stretch, column: Column) -> None:
    if (amount := step.columns.get(column)) is None:
        amount = step.columns[column] = Amount()
    amount.ms += stretch.ms
    amount.issued += stretch.issued
    if stretch.part.span is not GENERATING:
        amount.host += stretch.host
    if stretch.samples and len(amount.samples) < _MAX_SAMPLES:
        amount.samples += stretch.samples
    if len(step.marks) < _MAX_MARKS:
        step.marks.append((stretch.began, stretch.ended, column))
    else:
        step.is_marked = False
