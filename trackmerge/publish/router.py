"""Turns records into the rows of one sink: it chooses the series, thins ours, and packs the values that are left.

Values stay in numpy columns until they have passed the thinners. Only those that are sent get a `Series` and a row.
"""

from __future__ import annotations

import functools
import hashlib
from itertools import islice

import msgspec
import numpy as np

from trackmerge.model import columns, keys
from trackmerge.model.manifest import Manifest, Volume
from trackmerge.model.records import (
    RANK_MASK,
    Change,
    Key,
    Op,
    Points,
    Record,
    Scope,
    Series,
    SeriesRow,
    Statistic,
    Table,
)
from trackmerge.publish.packer import TICK, Packer, Piece
from trackmerge.publish.thinner import OFFER, Thinner, allowances

_VITAL_KEYS = ("gpu/utilization_percent", "gpu/memory_used_gib")
_MAX_HEALTH_POINTS = 64  # Of one finding.
_MAX_CACHED_SERIES = 200_000
_FLAGS = ("users", "sampled", "by_node", "curve", "summaries", "chosen", "vital")
_TRAITS = np.dtype([("hash", "<i8"), ("op", "u1"), *((name, "?") for name in _FLAGS)])
# One value of one series. `point` is its index in the record.
_VALUE = np.dtype([("point", "<i8"), ("statistic", "<i8"), ("member", "<i8"), ("value", "<f8")])


class RouterState(msgspec.Struct):
    """All that a router has learnt from the records so far. With it, a new router gives the same rows."""

    thinners: list[Thinner]
    packer: Packer = msgspec.field(default_factory=Packer)
    names: set[str] = set()  # The user has taken these, so our series move aside.
    most_members: dict[str, int] = {}  # That any sample of each key has had.
    points: int = 0  # The `points_before` that the next record should have.
    lost: int = 0  # Curve points that the journal no longer had when this sink came to them.
    dropped: int = 0  # The last value of health/dropped_values.
    offered_members: bool = False  # Some key could have had a series for each member.
    chose_members: bool = False

    @classmethod
    def new(cls, manifest: Manifest, volume: Volume | None) -> RouterState:
        return cls([Thinner(each, each.burst) for each in allowances(manifest.config, volume)])


class Router:
    """The user's merged curves and the findings always go out whole. Every other series passes through the thinners."""

    def __init__(self, manifest: Manifest, volume: Volume | None, state: RouterState | None = None) -> None:
        self.state = state or RouterState.new(manifest, volume)
        self._config, self._world_size, self._volume = manifest.config, manifest.world_size, volume
        self._series: dict[int, Series] = {}

    def rows(self, record: Record) -> list[SeriesRow]:
        """Give it each record once, in order."""
        state = self.state
        if record.sent is not None:
            state.dropped = record.dropped
            return record.sent[self._volume is not None]
        state.lost += max(record.points_before - state.points, 0)
        state.points = record.points_before + record.points.curve_points
        if not state.names.issuperset(record.names) or len(self._series) > _MAX_CACHED_SERIES:
            state.names.update(record.names)
            self._series.clear()
        pieces = self._health(record)
        if len(record.points.table):
            traits = self._traits(record.points)
            times = _times(record.points.table, traits)
            values = [_merged(record.points.table, np.flatnonzero(traits["curve"]))]
            if len(record.points.shares):
                values += [self._summaries(record, traits), self._members(record.points, traits)]
            kept = self._thinned(columns.concatenate(values), traits, times)
            is_curve = kept["statistic"] == Statistic.MERGED
            pieces += self._pieces(record, traits, times, columns.where(kept, is_curve), curves=True)
            pieces += self._pieces(record, traits, times, columns.where(kept, ~is_curve), curves=False)
        return state.packer.pack(pieces)

    def _health(self, record: Record) -> list[Piece]:
        values = [
            (
                keys.HEALTH[finding.kind],
                rank,
                record.step if finding.step is None else finding.step,
                finding.time,
            )
            for finding in record.findings
            if finding.kind in keys.HEALTH
            for rank in finding.ranks[:_MAX_HEALTH_POINTS]
        ]
        if record.time and (dropped := record.dropped + self.state.lost) > self.state.dropped:
            self.state.dropped = dropped
            values.append((keys.DROPPED_VALUES, dropped, record.step, record.time))
        pieces = []
        for name, value, step, time in values:
            series = keys.series_of(Key(name, Scope.HEALTH), Statistic.MERGED, 0, self.state.names)
            pieces.append(Piece(time, 0, 0, step or 0, {series: float(value)}, {}, curves=True))
        return pieces

    def _traits(self, points: Points) -> Table:
        """Of each point's key."""
        found = [_traits_of(key, self._world_size, self._config.per_rank) for key in points.keys]
        return np.frombuffer(b"".join(found), _TRAITS).take(points.table["key"])

    def _summaries(self, record: Record, traits: Table) -> Table:
        """In the result, the rank that holds an extreme stands right after that extreme."""
        points, table, sampled = record.points, record.points.table, traits["sampled"]
        sums = sampled & (traits["op"] == Op.SUM)
        # A share with no weight repeats another rank's reading of the same card, and is not in the sum.
        summed = np.add.reduceat(
            points.shares["weight"] > 0, columns.starts_of(points.counts), dtype=np.int64
        )
        found = {
            Statistic.MIN: (table["min"], True),
            Statistic.MIN_RANK: (table["min_member"] & RANK_MASK, True),
            Statistic.MAX: (table["max"], True),
            Statistic.MAX_RANK: (table["max_member"] & RANK_MASK, True),
            Statistic.COUNT: (table["count"], ~sampled),
            Statistic.SUM: (table["value"], sums),
            Statistic.MEAN: (table["value"] / np.where(sums, np.maximum(summed, 1), 1), sampled),
            Statistic.NONFINITE: (table["nonfinite"], table["nonfinite"] > 0),
        }
        wanted = traits["summaries"] & ~self._lacking_ended_ranks(record, sampled)
        owners, kinds = np.nonzero(np.column_stack([wanted & present for _, present in found.values()]))
        values = np.zeros(len(owners), _VALUE)
        values["point"], values["statistic"] = owners, np.array(list(found))[kinds]
        values["value"] = np.array([numbers for numbers, _ in found.values()], float)[kinds, owners]
        return values

    def _lacking_ended_ranks(self, record: Record, sampled: Table) -> Table:
        """A tracker shows a series' last value, which must not be a summary of only the ranks that ended last."""
        table, most = record.points.table, self.state.most_members
        lacking, samples = np.zeros(len(table), bool), np.flatnonzero(sampled)
        for index, number, count in zip(
            samples.tolist(), table["key"][samples].tolist(), table["count"][samples].tolist(), strict=True
        ):
            name = record.points.keys[number].name
            most[name] = max(count, most.get(name, 0))
            lacking[index] = record.ranks_ended and count < most[name]
        return lacking

    def _members(self, points: Points, traits: Table) -> Table:
        """A correction repeats only the values that have changed."""
        counts = points.counts
        few = np.where(traits["by_node"], counts, self._world_size) <= self._config.max_rank_series
        offered = traits["summaries"] & few
        owners = np.flatnonzero(offered & traits["chosen"])
        self.state.offered_members |= bool(offered.any())
        self.state.chose_members |= bool(len(owners))
        shares = columns.ranges(columns.starts_of(counts)[owners], counts[owners])
        changed = points.changes[shares] != Change.SAME_VALUE
        values = np.empty(np.count_nonzero(changed), _VALUE)
        values["point"], values["statistic"] = np.repeat(owners, counts[owners])[changed], Statistic.MEMBER
        values["member"], values["value"] = (
            points.shares[name][shares[changed]] for name in ("member", "value")
        )
        return values

    def _thinned(self, values: Table, traits: Table, times: Table) -> Table:
        """The rank that holds an extreme means something only beside that extreme, and goes with it."""
        statistics = values["statistic"]
        holds = (statistics == Statistic.MIN_RANK) | (statistics == Statistic.MAX_RANK)
        kept = (statistics == Statistic.MERGED) & traits["users"][values["point"]]
        chosen = np.flatnonzero(~holds & ~kept)
        offered = values.take(chosen)
        offers, own = np.empty(len(chosen), OFFER), traits.take(offered["point"])
        offers["series"], offers["time"] = _series_ids(own, offered), times[offered["point"]]
        offers["value"], offers["cost"] = offered["value"], 1 + np.append(holds, False)[chosen + 1]
        offers["sampled"], offers["alarm"] = own["sampled"], offered["statistic"] == Statistic.NONFINITE
        offers["vital"] = own["vital"] & (offered["statistic"] == Statistic.MEMBER)
        offers["curve"] = offered["statistic"] == Statistic.MERGED
        for thinner in self.state.thinners:
            passed = thinner.keep(offers)
            offers, chosen = columns.where(offers, passed), chosen[passed]
        kept[chosen] = True
        kept[1:] |= holds[1:] & kept[:-1]
        return columns.where(values, kept)

    def _pieces(
        self, record: Record, traits: Table, times: Table, values: Table, *, curves: bool
    ) -> list[Piece]:
        """Gathers the values that were logged together."""
        if not len(values):
            return []
        owners = values["point"]
        table, traits = record.points.table.take(owners), traits.take(owners)
        axes = np.array(record.point_axes)[owners] if record.point_axes else np.full(len(owners), -1)
        steps = np.where(traits["sampled"], 0, table["step"])
        places = [times[owners], table["visit"], table["revision"], steps, traits["sampled"], axes]
        # Keys that differ only in their op share their series, and no piece may have one twice.
        marks = [traits["op"], table["slot"], *reversed(places)]
        order = np.lexsort(marks)
        starts = columns.firsts(*(mark[order] for mark in marks))
        series = self._series_of(
            record.points.keys, table["key"][order], traits.take(order), values.take(order)
        )
        pairs = zip(series, values["value"][order].tolist(), strict=True)
        counts = np.diff(starts, append=len(order)).tolist()
        return [
            Piece(
                time,
                visit,
                revision,
                None if sampled else step,
                dict(islice(pairs, count)),
                record.axes[at] if at >= 0 else {},
                curves,
            )
            for time, visit, revision, step, sampled, at, count in zip(
                *(column[order[starts]].tolist() for column in places), counts, strict=True
            )
        ]

    def _series_of(self, listed: list[Key], numbers: Table, traits: Table, values: Table) -> list[Series]:
        ids, known = _series_ids(traits, values).tolist(), self._series
        for index in [index for index, each in enumerate(ids) if each not in known]:
            if ids[index] not in known:
                _, statistic, member, _ = values.item(index)
                known[ids[index]] = keys.series_of(
                    listed[numbers[index]], Statistic(statistic), member, self.state.names
                )
        return list(map(known.__getitem__, ids))


@functools.lru_cache(2**16)
def _traits_of(key: Key, world_size: int, per_rank: tuple[str, ...]) -> bytes:
    """One `_TRAITS` record. Its hash is the same in every process, since the thinners' state is saved."""
    digest = hashlib.blake2b(msgspec.msgpack.encode(key.without_op()), digest_size=8).digest()
    flags = (
        key.scope == Scope.USER,
        key.sampled,
        key.scope == Scope.NODE_SAMPLE,
        keys.has_curve(key),
        keys.has_summaries(key, world_size),
        keys.is_chosen(key, per_rank),
        key.sampled and key.name in _VITAL_KEYS,
    )
    return digest + bytes([key.op, *flags])


def _series_ids(traits: Table, values: Table) -> Table:
    ids: Table = traits["hash"] ^ (values["statistic"] << 32 | values["member"])
    return ids


def _times(table: Table, traits: Table) -> Table:
    """A sample stands at its slot. A correction follows the point that it corrects."""
    times: Table = np.where(traits["sampled"], table["slot"] / 1000, table["time"]) + table["revision"] * TICK
    return times


def _merged(table: Table, indices: Table) -> Table:
    values = np.zeros(len(indices), _VALUE)
    values["point"], values["statistic"], values["value"] = indices, Statistic.MERGED, table["value"][indices]
    return values
