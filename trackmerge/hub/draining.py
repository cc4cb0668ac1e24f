"""Carries out one request to publish and deliver all that the hub has.

Taking frames comes before merging them. Merging can be finished later, but a rank that has exited can hand over
nothing.
"""

from __future__ import annotations

import enum
import logging

from trackmerge.hub.alarm import Alarm
from trackmerge.hub.pipeline import Pipeline
from trackmerge.model.clock import Clock
from trackmerge.publish.delivery import Delivery
from trackmerge.publish.presenter import Presenter
from trackmerge.wire.messages import Drain

logger = logging.getLogger(__name__)

MERGING_TURN = 0.25  # After this long the hub listens again, however much is left to merge.
_ENDING_RESERVE = 1.5  # A run that is ours is ended this long before the deadline, delivered or not.
# Taking and merging end this long before the deadline, or a sixth of the time if that is less.
_DELIVERY_RESERVE = 2.0
_AFTER_DELIVERY = 15.0


class Stage(enum.IntEnum):
    """In order of worth, so that whatever the deadline cuts short is in the journal."""

    TAKING = 0
    MERGING = 1
    STORING = 2
    DELIVERING = 3
    DONE = 4


class Draining:
    """The hub calls `tick` in place of the pipeline's, until the stage is DONE. No call waits.

    The deadline bounds how long rank 0 waits. When a job ends, the hub itself goes on for as long as a tracker that
    it writes to is taking values.
    """

    def __init__(
        self,
        drain: Drain,
        pipeline: Pipeline,
        sinks: list[Delivery],
        presenter: Presenter,
        alarm: Alarm,
        clock: Clock,
        now: float,
    ) -> None:
        self.drain, self.stage = drain, Stage.TAKING
        self.continuing = False  # The job's deadline has passed, and the hub goes on without rank 0.
        self._pipeline, self._sinks, self._presenter = pipeline, sinks, presenter
        self._alarm, self._now = alarm, now
        self._began, self._time = now, clock.monotonic
        self._last_deadline = drain.deadline
        span = max(drain.deadline - self._time(), 0)
        self._work_until = drain.deadline - min(_DELIVERY_RESERVE, span / 6)
        self._disk_until = drain.deadline - span / 2
        self._merged_all = False
        pipeline.closing = True
        for sink in sinks:
            sink.hurry(True, complete=False)

    def tick(self, now: float, *, orphaned: bool) -> None:
        pipeline, self._now = self._pipeline, now
        if self.stage is Stage.TAKING:
            self._take(now)
        elif self.stage > Stage.MERGING:
            pipeline.tick(now, until=self._time() + MERGING_TURN)
        if self.stage is Stage.MERGING:
            pipeline.tick(now, everything=True, until=self._time() + MERGING_TURN)
            self._merged_all = pipeline.merger.idle
            if self._merged_all or (self._time() > self._work_until and not self._can_merge_on()):
                self.stage = Stage.STORING
        if self.stage is Stage.STORING and not (
            pipeline.journal.awaits_disk and self._time() < self._disk_until
        ):
            self._publish()
        if self.stage is Stage.DELIVERING:
            self._deliver(orphaned)
        if (
            self.stage < Stage.DONE
            and self.drain.outcome
            and self._time() >= self.drain.deadline
            and not self.continuing
        ):
            self._continue_alone()

    def _can_merge_on(self) -> bool:
        """A sink that needs rank 0 must get what there is before the deadline. Others can wait for the rest."""
        return bool(self.drain.outcome and self._sinks) and all(sink.responsive for sink in self._sinks)

    def _continue_alone(self) -> None:
        self.continuing = True
        for sink in self._sinks:
            if sink.responsive:
                sink.say_continuing()
            elif sink.needs_rank_zero:
                sink.close()
                if sink.writer:
                    self._presenter.withdraw(sink.writer)

    def _take(self, now: float) -> None:
        pipeline = self._pipeline
        # Merging can be done later, but a rank that has exited can hand over nothing.
        busy = pipeline.roster.handing_over(now)
        pipeline.tick(now, until=0.0 if busy and not pipeline.full else self._time() + MERGING_TURN)
        if busy and self._time() < self._work_until:
            return
        if self._time() >= self.drain.wait_until or (
            self._ranks_are_done() and not pipeline.roster.awaits_witness(now)
        ):
            self.stage = Stage.MERGING
            pipeline.take_spools(range(len(pipeline.roster.ranks)))
            if self.drain.outcome == "finished" and self.drain.all_expected:
                self._name_absent_ranks()

    def _ranks_are_done(self) -> bool:
        """A rank that is blocked in a collective is waiting for rank 0, and will log nothing more meanwhile."""
        return all(
            not rank.expected
            or (
                rank.caught_up > self._began
                and (rank.heartbeat.in_collective or (self.drain.outcome is None and rank.status.rank == 0))
            )
            for rank in self._pipeline.roster.ranks
        )

    def _name_absent_ranks(self) -> None:
        roster = self._pipeline.roster
        roster.cut_off()
        if missing := [rank.status.rank for rank in roster.ranks if not rank.status.host]:
            logger.warning(
                "trackmerge: %d of %d ranks never connected (%s), so merged values leave them out. "
                "Check that every rank calls wrap; `trackmerge doctor` tests the connection.",
                len(missing),
                len(roster.ranks),
                ", ".join(f"rank {rank}" for rank in missing[:8]),
            )

    def _publish(self) -> None:
        self.stage = Stage.DELIVERING
        self._pipeline.records.serves_unwritten |= self._pipeline.journal.awaits_disk
        if self.drain.outcome:
            self._pipeline.end()
            self._alarm.end(self._pipeline.outcome_of(self.drain.outcome))
        self._pipeline.save_status()
        for sink in self._sinks:
            sink.hurry(True)

    def _deliver(self, orphaned: bool) -> None:
        drain = self.drain
        left = drain.deadline - self._time()
        sinks = self._sinks if drain.release is None else self._sinks[drain.release :][:1]
        for sink in sinks:
            if drain.outcome and (orphaned or sink.status.severed):
                self._abandon(sink)
        done = all(sink.settled for sink in sinks)
        if drain.outcome or drain.release is not None:
            # The report says what is folded, so it waits for the journal's last pass.
            is_folded = not drain.outcome or self._pipeline.upkeep.finish()
            outcome = drain.outcome and self._pipeline.outcome_of(drain.outcome)
            done &= is_folded and self._presenter.finish(drain.deadline, outcome)
        if drain.outcome and (done or left < _ENDING_RESERVE):
            done &= all([sink.end(drain.outcome) for sink in sinks])  # noqa: C419
        done &= not drain.outcome or self._alarm.is_through(self._now)
        # A sink may just have refused a value, and that count has yet to be published.
        done &= self._pipeline.refused_by_sinks == sum(sink.status.dropped for sink in self._sinks)
        if drain.outcome and any(sink.responsive and not sink.settled for sink in sinks):
            # Once the values are through, the report and the end of the run get a little time too.
            self._last_deadline = max(self._time() + _AFTER_DELIVERY * self.continuing, drain.deadline)
        elif (
            done
            or self._time() >= self._last_deadline
            or (left <= 0 and not any(sink.responsive for sink in sinks))
        ):
            self._finish()

    def _abandon(self, sink: Delivery) -> None:
        sink.orphan()
        if sink.writer and sink.needs_rank_zero:
            self._presenter.withdraw(sink.writer)

    def _finish(self) -> None:
        drain, self.stage, self._pipeline.closing = self.drain, Stage.DONE, False
        if drain.outcome:
            self._presenter.close()
            for sink in self._sinks:
                sink.close()
            self._pipeline.close(drain.outcome)
            return
        for number, sink in enumerate(self._sinks):
            sink.hurry(False)
            if number == drain.release:
                sink.release(merged=self._merged_all)
                if sink.writer:
                    self._presenter.withdraw(sink.writer)
