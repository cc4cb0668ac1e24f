"""Notices that a node's or a card's memory will run out at its present growth.

Growth counts if it is steady, and has used about as much memory as is still free. A cache that levels off early never
gets that far. Only the lowest reading of each stretch of time is kept, so that spikes say nothing.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trackmerge.diagnosis.rule import Evidence, name_rank
from trackmerge.merge.roster import Roster
from trackmerge.model import columns
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.records import PART_SHIFT, RANK_MASK, Points, Table
from trackmerge.model.words import duration, list_ranks

_OWN, _WORKERS = "process/memory_gib", "process/workers_memory_gib"
_HOST_USED, _HOST_SHARE = "host/memory_used_gib", "host/memory_percent"
_CARD_USED, _ALLOCATED, _PEAK = (f"gpu/memory_{name}_gib" for name in ("used", "allocated", "peak"))
_WHOSE = {
    _OWN: "the host memory of",
    _WORKERS: "the host memory of the loader workers of",
    _CARD_USED: "the GPU memory of",
}
_WATCHED = (_OWN, _WORKERS, _HOST_USED, _HOST_SHARE, _CARD_USED, _ALLOCATED, _PEAK)

_SERIES = np.array([_WATCHED.index(name) for name in (_OWN, _WORKERS, _CARD_USED)])

_WARM_UP = 5  # Steps.
_IDLE = 10.0  # Seconds without a step, after which samples are passed over.
_SCALES, _COARSER = 10, 4  # A reading of each scale stands for so many of the last.
_WINDOWS = (13, 25, 37)  # Readings. Each has three thirds between its first and its last.
_STEADY = 0.6  # Of the mean growth, in each third.
_LONG, _LONG_REACH = 7_200.0, 3.0  # Growth that has lasted so long is followed so many times as far ahead.
_CULPRIT = 0.25  # Of the growth of the rank that grows most.


class _Reading(NamedTuple):
    """The lowest values of some samples, with a row for each series and a column for each rank."""

    time: float
    values: Table


class Leaks:
    """Samples count only while steps advance, so that loading and evaluation raise nothing."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster
        self._latest = np.full((len(_WATCHED), len(roster.ranks)), np.nan)
        self._scales: list[deque[_Reading]] = [deque(maxlen=_WINDOWS[-1]) for _ in range(_SCALES)]
        self._counts = [0] * _SCALES
        self._slot = self._steps = 0
        self._step: int | None = None
        self._advanced = 0.0
        # By subject: the rank, the time and the step.
        self._first: dict[str, tuple[int, float, int | None]] = {}

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.points is None or not len(evidence.points.shares):
            return []
        findings: list[Finding] = []
        for time in self._samples(evidence.points):
            step, self._step = self._step, self._roster.last_step
            if step is not None and self._step is not None and self._step != step:
                self._steps += self._step - step
                self._advanced = time
            if self._steps >= _WARM_UP and time - self._advanced <= _IDLE:
                findings += self._add(_Reading(time, self._series()), 0, evidence.wall)
        return findings

    def _samples(self, points: Points) -> Iterator[float]:
        """Takes the readings in, and yields the time of each moment once they are complete."""
        rows = np.array(
            [_WATCHED.index(k.name) if k.sampled and k.name in _WATCHED else -1 for k in points.keys]
        )
        rows, counts = rows[points.table["key"]], points.counts
        if not len(chosen := np.flatnonzero(rows >= 0)):
            return
        chosen = chosen[np.argsort(points.table["slot"][chosen], kind="stable")]
        shares = points.shares[columns.ranges(columns.starts_of(counts)[chosen], counts[chosen])]
        rows, slots = (np.repeat(each[chosen], counts[chosen]) for each in (rows, points.table["slot"]))
        ranks = shares["member"] & RANK_MASK
        kept = (ranks < self._latest.shape[1]) & (shares["member"] >> PART_SHIFT < 2)
        cells, values, slots = (
            (rows * self._latest.shape[1] + ranks)[kept],
            shares["value"][kept],
            slots[kept],
        )
        starts = columns.firsts(slots).tolist() if len(slots) else []
        for start, stop in itertools.pairwise([*starts, len(slots)]):
            if slots[start] > self._slot:
                yield self._slot / 1000
                self._slot = int(slots[start])
            self._latest.put(cells[start:stop], values[start:stop])

    def _series(self) -> Table:
        """Each rank's own memory, that of its workers, and that of its card. torch keeps what it has freed."""
        series: Table = np.fmax(self._latest.take(_SERIES, axis=0), 0)
        np.copyto(series[2], allocated := self._latest[_WATCHED.index(_ALLOCATED)], where=allocated >= 0)
        return series

    def _add(self, reading: _Reading, scale: int, wall: float) -> list[Finding]:
        readings = self._scales[scale]
        readings.append(reading)
        self._counts[scale] += 1
        if self._counts[scale] % _COARSER and scale == 0:
            return []
        findings: list[Finding] = []
        for size in _WINDOWS:
            if size <= len(readings):
                findings += self._judge([readings[-1 - third * (size // 3)] for third in (3, 2, 1, 0)], wall)
        if self._counts[scale] % _COARSER == 0 and scale + 1 < _SCALES:
            lowest = np.min([readings[-1 - back].values for back in range(_COARSER)], axis=0)
            findings += self._add(_Reading(reading.time, lowest), scale + 1, wall)
        return findings

    def _judge(self, readings: list[_Reading], wall: float) -> Iterator[Finding]:
        a, b, c, d = (each.values for each in readings)
        thirds = np.array([b - a, c - b, d - c])
        if not (
            3 * thirds.min(axis=0) > _STEADY / 2 * np.abs(d - a)
        ).any():  # Nothing grows half as steadily.
            return
        seconds = readings[-1].time - readings[0].time
        reach = _LONG_REACH if seconds >= _LONG else 1.0
        nodes = np.array([rank.status.node for rank in self._roster.ranks]) % thirds.shape[2]
        by_rank = thirds[:, 0] + thirds[:, 1]
        by_node = np.array([np.bincount(nodes, third, len(nodes)) for third in by_rank])
        _, _, used, share, card_used, allocated, peak = self._latest
        with np.errstate(divide="ignore", invalid="ignore"):
            on_hosts = used * (100 - share) / share
        for node in _running_out(by_node, on_hosts, reach):
            grown = by_rank.sum(axis=0) * (nodes == node)
            ranks = [rank for rank in np.argsort(-grown).tolist() if grown[rank] >= _CULPRIT * grown.max()]
            in_workers = thirds[:, 1, ranks[0]].sum() > thirds[:, 0, ranks[0]].sum()
            yield self._finding(
                _WORKERS if in_workers else _OWN,
                ranks,
                by_node[:, node].sum() / seconds,
                on_hosts[node],
                wall,
            )
        sizes = np.array([rank.origin.card_gib if rank.origin else 0.0 for rank in self._roster.ranks])
        on_cards = np.where(sizes > 0, sizes - np.where(np.isnan(allocated), card_used, peak), np.nan)
        if ranks := sorted(_running_out(thirds[:, 2], on_cards, reach), key=lambda rank: on_cards[rank]):
            rate = thirds[:, 2, ranks[0]].sum() / seconds
            yield self._finding(_CARD_USED, ranks, rate, on_cards[ranks[0]], wall)

    def _finding(self, key: str, ranks: list[int], rate: float, free: float, wall: float) -> Finding:
        more = f", with that of {list_ranks(ranks[1:])}," if ranks[1:] else ""
        pace = f"{rate * 3600:,.1f} GiB an hour" if rate < 1 / 60 else f"{rate * 60:,.1f} GiB a minute"
        text = (
            f"{_WHOSE[key]} {name_rank(self._roster, ranks[0])}{more} grows by {pace}, and will run out in about "
            f"{duration(max(free, 0) / rate)}: {max(free, 0):,.1f} GiB are free. Look for a list that keeps tensors, "
            "such as losses that are not detached, or for a cache without a limit."
        )
        title, step = f"Rank {ranks[0]} is running out of memory", self._roster.last_step
        subject = (
            "memory of cards"
            if key == _CARD_USED
            else f"memory of node {self._roster.ranks[ranks[0]].status.node}"
        )
        first = self._first.setdefault(subject, (ranks[0], wall, step))
        ranks = sorted(ranks, key=lambda rank: rank != first[0])
        return Finding(
            "memory",
            ranks[0],
            first[1],
            step,
            title,
            text,
            tuple(ranks[1:]),
            since_step=first[2],
            subject=subject,
            key=key,
        )


def _running_out(thirds: Table, free: Table, reach: float) -> list[int]:
    growth = thirds.sum(axis=0)
    is_steady = (
        (thirds.min(axis=0) >= _STEADY * growth / 3) & (thirds[2] >= _STEADY * thirds[0]) & (growth > 0)
    )
    found: list[int] = np.flatnonzero(is_steady & (free <= reach * growth)).tolist()
    return found
