"""Compares the ranks' surveys, and so tells each rank's waiting from its own work.

A rank waits at a collective from its own arrival until the last member's. On a device the same lag is by how much
longer the collective ran there than on the member where it was shortest. torch records that only with
TORCH_NCCL_ENABLE_TIMING, and it is not used in backward and sync, where collectives overlap with work. Without it, a
rank's wait is how much longer than the quickest rank it spent in the parts that have collectives. Transfer is compute.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trackmerge.merge.roster import Roster
from trackmerge.model import columns, keys
from trackmerge.model.code import Code
from trackmerge.model.frames import ARRIVAL, Channel, Survey
from trackmerge.model.records import Table

_PATIENCE = 10.0  # For the surveys of the other ranks. One that times nothing sends none.
_MAX_PARTS = 64


@dataclass(frozen=True)
class Step:
    """One step in milliseconds, with an entry for each rank. A `length` of NaN marks a rank as absent."""

    number: int
    slot: int
    length: Table
    own: dict[str, Table]  # Each part without its waiting. NaN where that cannot be told.
    waiting: Table  # NaN where it was not measured.
    collecting: Table
    host: Table  # For how long the host held the step up outside the phases.


class Surveys:
    """Keeps each rank's latest survey, and gives each step once."""

    def __init__(self, roster: Roster) -> None:
        self.stages: dict[int, int] = {}
        self.code: dict[int, list[Code]] = {}  # As in each rank's latest survey.
        self._roster = roster
        self._latest: dict[int, Survey] = {}
        self._counted = False
        self._done = -1
        self._unread_since = math.inf  # When the oldest survey came that has not been looked at.

    def hear(self, rank: int, survey: Survey, now: float) -> None:
        if survey.counted and not self._counted:  # What came before were the micro-batches of the first step.
            self._counted, self._done, self._latest = True, -1, {}
        if survey.counted == self._counted:
            self._latest[rank], self._unread_since = survey, min(self._unread_since, now)
        self.code[rank] = survey.code
        if survey.stage is not None:
            self.stages[rank] = survey.stage

    def settle(self, now: float, *, everything: bool) -> list[Step]:
        if self._unread_since == math.inf:
            return []
        ahead = {rank: survey for rank, survey in self._latest.items() if survey.numbers[-1] > self._done}
        if not (
            everything or now - self._unread_since > _PATIENCE or ahead.keys() >= set(self._roster.expected())
        ):
            return []
        self._unread_since = math.inf
        if not ahead:
            return []
        # A rank that has yet to survey the latest steps will do so later.
        ends = [survey.numbers[-1] for survey in ahead.values()]
        last = max(ends) if everything else min(ends)
        steps = _steps(ahead, self._lags(ahead), range(self._done + 1, last + 1), len(self._roster.ranks))
        self._done = max((step.number for step in steps), default=self._done)
        return steps

    def _lags(self, surveys: dict[int, Survey]) -> dict[int, Table]:
        """For each arrival of each rank, the seconds until the last member's. NaN if a member's is not known."""
        channels: dict[Channel, int] = {}
        clocks: dict[tuple[str, float], int] = {}
        tables = [np.frombuffer(survey.arrivals, ARRIVAL) for survey in surveys.values()]
        ids, own_clocks = [], []
        for (rank, survey), table in zip(surveys.items(), tables, strict=True):
            known = [channels.setdefault(channel, len(channels)) for channel in survey.channels]
            ids.append(np.array(known, np.int64)[table["channel"]])
            clock = self._roster.ranks[rank].status.host, survey.offset
            own_clocks.append(clocks.setdefault(clock, len(clocks)))
        sizes = list(map(len, tables))
        if not sum(sizes):
            return {rank: np.empty(0) for rank in surveys}
        channel, every = np.concatenate(ids), columns.concatenate(tables)
        clock_of, doubt = np.repeat(own_clocks, sizes), np.repeat([s.doubt for s in surveys.values()], sizes)
        _, collective, present = np.unique(
            channel << 40 | every["number"] & (2**40 - 1), return_inverse=True, return_counts=True
        )
        last = np.lexsort((every["time"], collective))[np.cumsum(present) - 1][collective]
        lags = every["time"][last] - every["time"]
        # What two clocks may differ by is no evidence, and would add up over many collectives.
        unlike = (clock_of != clock_of[last]) & ~np.array([each.on_device for each in channels])[channel]
        lags = np.maximum(lags - unlike * (doubt + doubt[last]), 0)
        lags[present[collective] != np.array([each.members for each in channels])[channel]] = np.nan
        return dict(zip(surveys, np.split(lags, np.cumsum(sizes)[:-1]), strict=True))


def _waits(survey: Survey, lags: Table) -> Table:
    """Milliseconds by step and part. Collectives may be under way together, so no moment is counted twice."""
    arrivals = np.frombuffer(survey.arrivals, ARRIVAL)
    waits = np.zeros((len(survey.numbers), len(survey.parts)))
    counts = arrivals["step"] >= 0
    arrivals, lags = arrivals[counts], lags[counts]
    if not len(arrivals):
        return waits
    host = np.flatnonzero(~np.array([each.on_device for each in survey.channels])[arrivals["channel"]])
    host = host[np.isfinite(lags[host])]
    begin, channel = arrivals["time"][host], arrivals["channel"][host]
    end = begin + lags[host]
    went_on = np.flatnonzero((begin[1:] < end[:-1]) & (channel[1:] == channel[:-1]))
    end[went_on] = begin[went_on]
    covered = np.maximum.accumulate(np.append(-np.inf, end))[:-1]
    lags[host] = np.maximum(end - np.maximum(begin, covered), 0)
    np.add.at(waits, (arrivals["step"], arrivals["part"]), lags * 1000)
    return waits


def _steps(surveys: dict[int, Survey], lags: dict[int, Table], wanted: range, world_size: int) -> list[Step]:
    common = {number for survey in surveys.values() for number in survey.numbers if number in wanted}
    numbers = sorted(common)[-len(max(surveys.values(), key=lambda each: len(each.numbers)).numbers) :]
    rows_of = {number: row for row, number in enumerate(numbers)}
    shape = len(numbers), world_size
    length, waiting, unmeasured, collecting, host = (np.full(shape, np.nan, np.float32) for _ in range(5))
    own: dict[str, Table] = defaultdict(lambda: np.zeros(shape, np.float32))
    slots = np.full(len(numbers), -1)
    for members in _alike(surveys):
        survey, each = surveys[members[0]], [surveys[rank] for rank in members]
        waits = np.stack([_waits(surveys[rank], lags[rank]) for rank in members])
        times, held_up, unknown = (
            np.frombuffer(b"".join(tables), kind).reshape(waits.shape)
            for tables, kind in (
                ([one.times for one in each], np.float32),
                ([one.host or bytes(len(one.times)) for one in each], np.float32),
                ([one.unknown for one in each], bool),
            )
        )
        waits[..., survey.waits] = times[..., survey.waits]
        rows = np.array([rows_of.get(number, -1) for number in survey.numbers])
        kept = (rows >= 0) & np.isfinite(waits).all(axis=2)
        member, step = np.nonzero(kept)
        rows, rank = rows[step], np.array(members)[member]
        times, unknown, waits, held_up = times[kept], unknown[kept], waits[kept], held_up[kept]
        length[rows, rank] = times.sum(axis=1)
        host[rows, rank] = held_up[:, [name != "data" for name in survey.parts]].sum(axis=1)
        collecting[rows, rank] = np.array([one.collecting for one in each])[kept]
        np.maximum.at(slots, rows, np.array([one.slots for one in each])[kept])
        waiting[rows, rank] = _total(survey, times - held_up, waits, unknown)
        unmeasured[rows, rank] = 0 if survey.sends else np.where(unknown, times - held_up, 0).sum(axis=1)
        work = np.where(unknown, np.nan, times - waits)
        for column, name in enumerate(survey.parts):
            own[name if name in own or len(own) < _MAX_PARTS else "other"][rows, rank] += work[:, column]
    # The rank that spends least in such parts has waited for no one. Its time there is the transfer itself.
    transfer = np.where(np.isnan(waiting), np.inf, unmeasured).min(axis=1, keepdims=True)
    waiting = np.clip(waiting - transfer, 0, length)
    return [
        Step(number, int(slots[row]), length[row], {n: t[row] for n, t in own.items()}, *rest)
        for row, (number, *rest) in enumerate(zip(numbers, waiting, collecting, host, strict=True))
        if np.isfinite(length[row]).any()
    ]


def _alike(surveys: dict[int, Survey]) -> list[list[int]]:
    """The ranks whose surveys have the same rows and columns, and so can be worked on as one table."""
    groups: dict[object, list[int]] = defaultdict(list)
    for rank, each in surveys.items():
        groups[tuple(each.numbers), tuple(each.parts), tuple(each.waits), each.recorded, each.sends].append(
            rank
        )
    return list(groups.values())


def _total(survey: Survey, times: Table, waits: Table, unknown: Table) -> Table:
    """What is measured, and all of the gaps and of sync where it is not. In the model's own code it cannot be told."""
    if not survey.recorded:
        declared = bool(survey.waits)
        return np.where(declared & ~unknown[:, 1:].any(axis=1), waits.sum(axis=1), np.nan)
    gaps = np.array([name in ("other", "sync") or name.startswith(keys.GAP) for name in survey.parts])
    return np.where((unknown & ~gaps).any(axis=1), np.nan, np.where(unknown, times, waits).sum(axis=1))
