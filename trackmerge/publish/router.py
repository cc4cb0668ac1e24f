"""Turns records into the rows of one sink.

Most sinks take any value at any step, so their values are packed into rows as they come. A sink with an `Order`
counts its own steps, and its rows are laid out in `ordered/`. A sink with system metrics gets the samples there too.
"""

from __future__ import annotations

from itertools import islice

import msgspec
import numpy as np

from trackmerge.model import columns, keys
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.records import Key, Op, Points, Record, Scope, Seat, SeriesRow, Statistic
from trackmerge.publish.ordered.points import join
from trackmerge.publish.ordered.riders import Health
from trackmerge.publish.ordered.sequencer import Sequencer
from trackmerge.publish.packer import Packer, Piece
from trackmerge.publish.selection import Knowledge, Selection, Selector, thinned
from trackmerge.publish.thinner import Thinner, allowances, system_allowances

_MAX_HEALTH_POINTS = 64  # Of one finding.
_INSTEAD_OF_MEMBERS = (Statistic.MEAN, Statistic.MIN, Statistic.MAX)


class RouterState(msgspec.Struct):
    """All that a router has learnt from the records so far. With it, a new router gives the same rows."""

    thinners: list[Thinner]
    system_thinners: list[Thinner] = []
    knowledge: Knowledge = msgspec.field(default_factory=Knowledge)
    packer: Packer = msgspec.field(default_factory=Packer)
    sequencer: Sequencer | None = None
    seats: dict[int, Seat] = {}
    points: int = 0  # The `points_before` that the next record should have.
    lost: int = 0  # Curve points and calls that the journal no longer had when this sink came to them.
    dropped: int = 0  # The last value of health/dropped_values.

    @classmethod
    def new(cls, manifest: Manifest, address: Address, sink: int | None = None) -> RouterState:
        """`sink` is the number that rank 0's calls on the run have, if it is one of the job's own."""
        config, volume = manifest.config, address.volume
        return cls(
            [Thinner(each, each.burst) for each in allowances(config, volume)],
            [Thinner(each, each.burst) for each in system_allowances(config, volume)],
            sequencer=Sequencer.new(manifest, address.order, sink) if address.order else None,
        )

    @property
    def calls_done(self) -> int:
        return self.sequencer.calls_done if self.sequencer else 0


class Router:
    """Give it each record once, in order."""

    def __init__(self, manifest: Manifest, address: Address, state: RouterState | None = None) -> None:
        self.state = state or RouterState.new(manifest, address)
        self._selector = Selector(manifest, self.state.knowledge)
        self._volume, self._layout = address.volume, address.layout

    def rows(self, record: Record) -> list[SeriesRow]:
        state, points = self.state, record.points
        if record.sent is not None:
            state.dropped = record.dropped
            return record.sent[self._volume is not None]
        state.lost += max(record.points_before - state.points, 0)
        state.points = record.points_before + points.curve_points
        state.seats = record.seats or state.seats
        self._selector.note_names(record.names)
        health, rows = self._health(record), self._system_rows(record)
        if state.sequencer:
            in_order = points.where_key(self._is_ordered)
            rows += self._ordered_rows(state.sequencer, record, points.take(np.flatnonzero(in_order)), health)
            if self._layout == "keys":
                return rows
            points, health = points.take(np.flatnonzero(~in_order)), []
        pieces = [
            Piece(time, 0, 0, step, {series: value}, curves=True) for series, value, step, time in health
        ]
        if len(points.table):
            kept = thinned(self._selector.select(points, ranks_ended=record.ranks_ended), state.thinners)
            is_curve = kept.values["statistic"] == Statistic.MERGED
            pieces += self._pieces(kept.where(is_curve), curves=True)
            pieces += self._pieces(kept.where(~is_curve), curves=False)
        return rows + state.packer.pack(pieces)

    def _is_ordered(self, key: Key) -> bool:
        """In the `runs` layout, all but the user's curves go to a run of ours, which has no rows to keep to."""
        return not key.is_copy if self._layout == "keys" else key.scope == Scope.USER and key.op != Op.SHARE

    def _health(self, record: Record) -> list[Health]:
        values = [
            (
                keys.HEALTH[finding.kind],
                rank,
                record.step if finding.step is None else finding.step,
                finding.time,
            )
            for finding in record.findings
            if finding.kind in keys.HEALTH and not finding.is_minor
            for rank in finding.ranks[:_MAX_HEALTH_POINTS]
        ]
        if record.time and (dropped := record.dropped + self.state.lost) > self.state.dropped:
            self.state.dropped = dropped
            values.append((keys.DROPPED_VALUES, dropped, record.step, record.time))
        taken = self.state.knowledge.names
        return [
            Health(
                keys.series_of(Key(name, Scope.HEALTH), Statistic.MERGED, 0, taken),
                float(value),
                step or 0,
                time,
            )
            for name, value, step, time in values
        ]

    def _system_rows(self, record: Record) -> list[SeriesRow]:
        """Each member's samples. A key that has no series for its members gets their mean and extremes."""
        if not (self._volume and self._volume.has_system_metrics):
            return []
        samples = record.points.take(np.flatnonzero(record.points.where_key(lambda key: key.sampled)))
        if not len(samples.table):
            return []
        selection = self._selector.select(samples, ranks_ended=record.ranks_ended)
        statistics, owners = selection.values["statistic"], selection.values["point"]
        is_member = statistics == Statistic.MEMBER
        stands_in = np.isin(statistics, _INSTEAD_OF_MEMBERS) & ~np.isin(owners, owners[is_member])
        kept = thinned(selection.where(is_member | stands_in), self.state.system_thinners)
        rows: dict[float, SeriesRow] = {}
        times, values = kept.times[kept.values["point"]].tolist(), kept.values["value"].tolist()
        for time, series, value in zip(times, self._selector.series(kept), values, strict=True):
            if time not in rows:
                rows[time] = SeriesRow(None, time, {}, seats=self.state.seats)
            rows[time].values[series] = value
        return [rows[time] for time in sorted(rows)]

    def _ordered_rows(
        self, sequencer: Sequencer, record: Record, points: Points, health: list[Health]
    ) -> list[SeriesRow]:
        missed = sequencer.waiting.missed
        parts = sequencer.parts(record, points, health)
        self.state.lost += sequencer.waiting.missed - missed
        if placed := [point for part in parts for point in part.points]:
            selection = self._selector.select(join(placed), ranks_ended=record.ranks_ended)
            kept = thinned(selection, self.state.thinners)
            rows = [part.row for part in parts for _ in part.points]
            owners, values = kept.values["point"].tolist(), kept.values["value"].tolist()
            for owner, series, value in zip(owners, self._selector.series(kept), values, strict=True):
                rows[owner].values[series] = value
        return [part.row for part in parts if part.row.turn or part.row.values or part.row.call]

    def _pieces(self, selection: Selection, *, curves: bool) -> list[Piece]:
        """Gathers the values that were logged together."""
        if not len(selection.values):
            return []
        owners = selection.values["point"]
        table, traits = selection.points.table.take(owners), selection.traits.take(owners)
        steps = np.where(traits["sampled"], 0, table["step"])
        places = [selection.times[owners], table["visit"], table["revision"], steps, traits["sampled"]]
        # Keys that differ only in their op share their series, and no piece may have one twice.
        marks = [traits["op"], table["slot"], *reversed(places)]
        order = np.lexsort(marks)
        starts = columns.firsts(*(mark[order] for mark in marks))
        ordered = selection._replace(values=selection.values.take(order))
        pairs = zip(self._selector.series(ordered), ordered.values["value"].tolist(), strict=True)
        counts = np.diff(starts, append=len(order)).tolist()
        return [
            Piece(time, visit, revision, None if sampled else step, dict(islice(pairs, count)), curves)
            for time, visit, revision, step, sampled, count in zip(
                *(column[order[starts]].tolist() for column in places), counts, strict=True
            )
        ]
