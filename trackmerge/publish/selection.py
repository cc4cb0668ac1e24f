"""Chooses the series of some points, thins ours, and names the values that are left.

Values stay in numpy columns until they have passed the thinners. Only those that are sent get a `Series`.
"""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

import msgspec
import numpy as np

from trackmerge.model import columns, keys
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import RANK_MASK, Change, Key, Op, Points, Scope, Series, Statistic, Table
from trackmerge.publish.packer import TICK
from trackmerge.publish.thinner import OFFER, Thinner

_VITAL_KEYS = ("gpu/utilization_percent", "gpu/memory_used_gib")
_MAX_CACHED_SERIES = 200_000
_FLAGS = ("users", "sampled", "by_node", "curve", "summaries", "chosen", "vital")
_TRAITS = np.dtype([("hash", "<i8"), ("op", "u1"), *((name, "?") for name in _FLAGS)])
# One value of one series. `point` is its index among the points.
_VALUE = np.dtype([("point", "<i8"), ("statistic", "<i8"), ("member", "<i8"), ("value", "<f8")])


class Knowledge(msgspec.Struct):
    """What the points so far have shown."""

    names: set[str] = set()  # The user has taken these, so our series move aside.
    most_members: dict[str, int] = {}  # That any sample of each key has had.
    offered_members: bool = False  # Some key could have had a series for each member.
    chose_members: bool = False


class Selection(NamedTuple):
    """Values of some points. `traits` and `times` have an entry for each point."""

    points: Points
    traits: Table
    times: Table
    values: Table

    def where(self, wanted: Table) -> Selection:
        return self._replace(values=columns.where(self.values, wanted))


class Selector:
    """The user's merged curves always go out whole. Every other series passes through the thinners."""

    def __init__(self, manifest: Manifest, state: Knowledge) -> None:
        self.state, self._config, self._world_size = state, manifest.config, manifest.world_size
        self._series: dict[int, Series] = {}

    def note_names(self, names: list[str]) -> None:
        if not self.state.names.issuperset(names) or len(self._series) > _MAX_CACHED_SERIES:
            self.state.names.update(names)
            self._series.clear()

    def select(self, points: Points, *, ranks_ended: bool) -> Selection:
        """Every value that a tracker could get for these points."""
        found = [_traits_of(key, self._world_size, self._config.per_rank) for key in points.keys]
        traits = np.frombuffer(b"".join(found), _TRAITS).take(points.table["key"])
        values = [_merged(points.table, np.flatnonzero(traits["curve"]))]
        if len(points.shares):
            values += [self._summaries(points, traits, ranks_ended), self._members(points, traits)]
        return Selection(points, traits, _times(points.table, traits), columns.concatenate(values))

    def series(self, selection: Selection) -> list[Series]:
        """Of each value."""
        points, values, known = selection.points, selection.values, self._series
        ids = _series_ids(selection.traits.take(values["point"]), values).tolist()
        for index in [index for index, each in enumerate(ids) if each not in known]:
            if ids[index] not in known:
                point, statistic, member, _ = values.item(index)
                key = points.keys[points.table["key"][point]]
                known[ids[index]] = keys.series_of(key, Statistic(statistic), member, self.state.names)
        return list(map(known.__getitem__, ids))

    def _summaries(self, points: Points, traits: Table, ranks_ended: bool) -> Table:
        """In the result, the rank that holds an extreme stands right after that extreme."""
        table, sampled = points.table, traits["sampled"]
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
        wanted = traits["summaries"] & ~self._lacking_ended_ranks(points, sampled, ranks_ended)
        owners, kinds = np.nonzero(np.column_stack([wanted & present for _, present in found.values()]))
        values = np.zeros(len(owners), _VALUE)
        values["point"], values["statistic"] = owners, np.array(list(found))[kinds]
        values["value"] = np.array([numbers for numbers, _ in found.values()], float)[kinds, owners]
        return values

    def _lacking_ended_ranks(self, points: Points, sampled: Table, ranks_ended: bool) -> Table:
        """A tracker shows a series' last value, which must not be a summary of only the ranks that ended last."""
        table, most = points.table, self.state.most_members
        lacking, samples = np.zeros(len(table), bool), np.flatnonzero(sampled)
        for index, number, count in zip(
            samples.tolist(), table["key"][samples].tolist(), table["count"][samples].tolist(), strict=True
        ):
            name = points.keys[number].name
            most[name] = max(count, most.get(name, 0))
            lacking[index] = ranks_ended and count < most[name]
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


def thinned(selection: Selection, thinners: list[Thinner]) -> Selection:
    """The rank that holds an extreme means something only beside that extreme, and goes with it."""
    _, traits, times, values = selection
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
    for thinner in thinners:
        passed = thinner.keep(offers)
        offers, chosen = columns.where(offers, passed), chosen[passed]
    kept[chosen] = True
    kept[1:] |= holds[1:] & kept[:-1]
    return selection.where(kept)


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
