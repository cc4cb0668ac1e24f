"""From records to the parts of a run's rows, in the order in which they are to be written.

It follows W&B's counter to know when a row ends, and which calls W&B would discard.
"""

from __future__ import annotations

import msgspec

from trackmerge.model.manifest import Manifest
from trackmerge.model.records import Op, Points, Record, Scope
from trackmerge.model.run_calls import Order
from trackmerge.publish.ordered.history import History, Part
from trackmerge.publish.ordered.points import split
from trackmerge.publish.ordered.riders import Health
from trackmerge.publish.ordered.waiting import LONGEST_WAIT, Waiting


class Sequencer(msgspec.Struct):
    """Calls wait for their points in `waiting`, and are then given their rows in `history`."""

    sink: int | None  # Whose calls it takes.
    waiting: Waiting
    history: History

    @classmethod
    def new(cls, manifest: Manifest, order: Order, sink: int | None) -> Sequencer:
        # A point may be open in a rank for the stall timeout, and then wait as long for a rank that is silent.
        patience = 2 * manifest.config.stall_timeout + LONGEST_WAIT
        return cls(sink, Waiting(order, patience), History.new(order, manifest.started))

    @property
    def calls_done(self) -> int:
        """The serial of the call up to which all have been given out."""
        kept = [self.history.first_unwritten, *(call.serial for call in self.waiting.calls[:1])]
        return min(filter(None, kept), default=self.waiting.serial + 1) - 1

    def parts(self, record: Record, points: Points, health: list[Health]) -> list[Part]:
        """`points` are those of the record that belong in this run."""
        waiting, history, riders = self.waiting, self.history, self.history.riders
        for call in record.calls:
            if call.sink == self.sink:
                waiting.add_call(call)
        for point in split(points):
            if point.key.scope != Scope.USER or point.key.op == Op.SHARE:
                riders.add(point)
            elif not waiting.add_point(point):
                history.add_correction(point)
        if record.horizon:
            waiting.add_horizon(record.horizon, record.time)
        for each in health:
            riders.add_health(each)
            history.add_to_summary(each.series, each.value, each.time)
        complete = bool(record.horizon and record.horizon.complete)
        for entry in waiting.due(riders.timed_up_to(waiting.clock), complete=complete):
            history.add(entry)
        history.tend(waiting.earliest)
        if complete:
            history.complete()
        parts, history.parts = history.parts, []
        return parts
