"""Makes a rank's frames from its calls and samples. It does no I/O, and has no thread of its own.

A frame carries values, and evidence for the hub's diagnosis. Evidence that cannot be made, or that the hub would
refuse, is left out with one warning, so that it never costs the values beside it.

A frame gives a call's step, weight and time once, since a large job's hub spends much of its time on decrypting,
copying and storing frames.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.frames import SMALL_JOB, Frame, Heartbeat, Origin, Remarks
from trackmerge.model.notices import FailOpen
from trackmerge.model.records import Table
from trackmerge.rank.aggregator import StepAggregator
from trackmerge.rank.context import RankContext
from trackmerge.rank.heartbeat import HeartbeatMonitor
from trackmerge.rank.link import HubClock
from trackmerge.rank.outbox import QUEUED, Cell, Outbox
from trackmerge.rank.sampler import Sampler
from trackmerge.wire import messages
from trackmerge.wire.messages import Ack

_CELL_BYTES = np.dtype((np.void, QUEUED.itemsize))  # As bytes, a NaN equals itself.
_MAX_SAMPLES_HELD = 10_000  # While the hub's clock is unknown.
_CODE_EVERY_IN_LARGE_JOB = 30  # Frames.
_CLOCK_STEP_MS = 10_000  # A sample that is further behind the last one means that the clock was set back.
# The fields of a frame that serve only the diagnosis, and what a warning calls each.
_EVIDENCE = {
    "heartbeat": "the heartbeat",
    "survey": "the survey of the latest steps",
    "checksums": "the check of the replicas",
    "code": "the naming of functions",
    "nonfinite": "the check of the losses",
    "crash": "the report of the error",
}


class _Sent(NamedTuple):
    """A frame that awaits its answer: the user's finished cells in it, and its open ones."""

    sequence: int
    finished: Table
    open: list[Cell]


class FrameMaker:
    """Each frame that `compose` gives counts as this rank's to lose, until it or a later one is `delivered`."""

    def __init__(self, context: RankContext, origin: Origin, training_thread: int | None = None) -> None:
        config = context.config
        self.sequence = 0
        self.is_watched = False
        self._code_every = 1 if origin.rank < SMALL_JOB else _CODE_EVERY_IN_LARGE_JOB
        self._hub_clock = HubClock(origin.rank)
        self.sampler = Sampler(context, origin.rank, self._hub_clock)
        self._origin, self._recorder, self._wall = origin, context.recorder, context.clock.wall
        self._sample_interval = config.sample_interval or 1.0
        self._outbox = Outbox(origin.rank, config.max_buffered_values)
        self._aggregator = StepAggregator(context.recorder, self._outbox, config, context.facts)
        self._facts, context.facts.prints_hints = context.facts, origin.rank == 0
        self.monitor = HeartbeatMonitor(context.activity, config, training_thread)
        self._activity, self._call_queues = context.activity, context.call_queues
        self._remarks, self._reports = context.remarks, context.reports
        self._last_slot = self._cells_sent = 0
        self._overflow = 0  # How much of the recorder's count is passed on. This thread must not write that.
        self._in_flight: deque[_Sent] = deque()
        self._open_at_hub: list[Cell] = []
        self._guards = {field: FailOpen(what) for field, what in _EVIDENCE.items()}
        self._facts_guard = FailOpen("the calculation of MFU")

    def gather(self) -> bool:
        """Moves a bounded number of calls, and all samples, into the outbox. Says whether more calls are ready."""
        self._facts.cards = self.sampler.gpu
        more = self._aggregator.fold()
        if not self._recorder.peek():
            self._aggregator.expire(self._wall())
        if overflow := self._recorder.dropped - self._overflow:
            self._overflow += overflow
            reason = "they come faster than it can fold them (TRACKMERGE_MAX_BUFFERED_VALUES)"
            self._outbox.drop(overflow, reason, self._recorder.dropped_name)
        self._take_samples()
        return more

    def compose(self, *, closing: bool = False, wait_for_device: bool = True) -> Frame:
        self.sequence += 1
        more = self.gather()
        if not (more or wait_for_device):
            self._aggregator.abandon()
        if last := closing and not self._recorder.peek():
            self._aggregator.seal()
            with self._facts_guard:
                self._facts.finish()
        sampler = self.sampler
        origin = msgspec.structs.replace(
            self._origin,
            gpu=sampler.gpu,
            cards=sampler.cards,
            card_numbers=sampler.card_numbers,
            card_gib=sampler.card_gib,
        )
        frame = Frame(origin, self.sequence, messages.encode([]))
        # This much is sent even if the full heartbeat fails.
        frame.heartbeat = Heartbeat(self._step, wrapped=self._activity.wrapped + self._hub_clock.offset)
        # The first frames carry no values: their times need the hub's clock, which the answers bring.
        whole = self._hub_clock.known and all([self._add_cells(frame), self._add_calls(frame, last=last)])
        frame.dropped, frame.backlog = self._outbox.dropped, more or not whole
        frame.closed = last and not frame.backlog
        frame.before, self._cells_sent = self._cells_sent, self._cells_sent + len(frame.finished)
        self._add_evidence(frame, "heartbeat", self._heartbeat)
        if self._hub_clock.known:
            self._add_reports(frame)
        if (remarks := self._remarks) != Remarks():
            frame.remarks = Remarks(list(remarks.media), dict(remarks.monitored), remarks.by_lightning)
        return frame

    def acknowledge(self, ack: Ack, sent: float) -> None:
        self.delivered(ack.sequence)
        self.sampler.samples_host = ack.samples_host
        self._hub_clock.compare(sent, ack.time, self._wall())

    def delivered(self, sequence: int) -> None:
        while self._in_flight and self._in_flight[0].sequence <= sequence:
            self._open_at_hub = self._in_flight.popleft().open

    def discard(self) -> int:
        """Gives up on all that the hub lacks, and returns how many of the user's values that was."""
        still_open = self._aggregator.open_cells()
        sent = [each.finished for each in self._in_flight]
        cells = columns.concatenate([*sent, self._outbox.own(), np.array(still_open, QUEUED)])
        # A cell that the hub had while it was open is not lost, unless it has grown since.
        at_hub = np.array(self._open_at_hub, QUEUED)
        count = int(np.isin(cells.view(_CELL_BYTES), at_hub.view(_CELL_BYTES), invert=True).sum())
        self._in_flight.clear()
        self._open_at_hub = still_open
        self._outbox.clear()
        return count + self._recorder.take_all()

    def _add_cells(self, frame: Frame) -> bool:
        """Says whether the frame had room for all cells."""
        still_open = self._aggregator.open_cells()
        frame.keys, frame.finished, frame.open, own = self._outbox.take(still_open, self._hub_clock.offset)
        self._in_flight.append(_Sent(self.sequence, own, still_open if frame.open else []))
        return not self._outbox.size and len(frame.open) == len(still_open)

    def _add_calls(self, frame: Frame, *, last: bool) -> bool:
        """Says whether the frame had room for all that are ready."""
        for queue in self._call_queues:
            frame.calls += queue.take(force=last)
        return not any(queue.has_ready for queue in self._call_queues)

    def _add_reports(self, frame: Frame) -> None:
        reports, clock = self._reports, self._hub_clock
        frame.beside, frame.lineage = reports.beside, reports.lineage
        if reports.survey:
            self._add_evidence(frame, "survey", lambda: reports.take_survey(clock))
        if reports.checksums:
            self._add_evidence(frame, "checksums", reports.take_checksums)
        if reports.code is not None and (frame.closed or self.sequence % self._code_every == 0):
            self._add_evidence(frame, "code", reports.take_code)
        if reports.nonfinite:
            self._add_evidence(frame, "nonfinite", reports.take_nonfinite)
        if reports.crash:
            self._add_evidence(frame, "crash", lambda: reports.take_crash(clock))

    def _add_evidence(self, frame: Frame, field: str, make: Callable[[], object]) -> None:
        with self._guards[field]:
            trial = Frame(frame.origin, frame.sequence, b"")
            setattr(trial, field, make())
            # The hub never answers a frame that it refuses, which would hold up all later values.
            messages.decode(messages.encode(trial))
            setattr(frame, field, getattr(trial, field))

    @property
    def _step(self) -> int | None:
        steps = self._activity.step, self._aggregator.step
        return max((step for step in steps if step is not None), default=None)

    def _heartbeat(self) -> Heartbeat:
        heartbeat = self.monitor.heartbeat(self._step, self._wall())
        heartbeat.wrapped += self._hub_clock.offset
        heartbeat.counts_from_zero = bool(self._facts.counts_from_zero)
        heartbeat.watched = self.is_watched
        heartbeat.peak_flops = self._facts.peak_used
        return heartbeat

    def _take_samples(self) -> None:
        samples, interval = self.sampler.samples, self._sample_interval
        while samples and (self._hub_clock.known or len(samples) > _MAX_SAMPLES_HELD):
            moment, parts = samples.popleft()
            slot = round(math.floor((moment + self._hub_clock.offset) / interval + 0.1) * interval * 1000)
            if 0 <= self._last_slot - slot < _CLOCK_STEP_MS:
                continue
            self._last_slot = slot
            for part, readings in parts.items():
                for key, value in readings.items():
                    self._outbox.cells.append(
                        (self._outbox.number(key), part, 0, slot, 0, value, 1.0, moment)
                    )
        self._outbox.pack()
