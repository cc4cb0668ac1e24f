"""Collects cells into points, and decides when each point is published.

Taking the same cell twice changes nothing, and a newer copy replaces an older one. So frames may be sent
again, or replayed from the journal, without doubling a value.

A cell waits in the inbox, joins its pending point, and is published with it. The point then stays in the history for
a while, where a late value can correct it. Keys that are no longer logged are forgotten, to make room for new ones.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from trackmerge.merge import places
from trackmerge.merge.history import History
from trackmerge.merge.inbox import Inbox, Sent, group, ranks_and_values
from trackmerge.merge.numbering import Numbering
from trackmerge.merge.pending import JOIN_WAIT, OpenCells, Pending, RankProgress, ready
from trackmerge.merge.places import HELD, Bundle
from trackmerge.merge.reduce import latest_shares, summarise
from trackmerge.merge.roster import Roster
from trackmerge.model import columns
from trackmerge.model.frames import CALL, Cells
from trackmerge.model.notices import Once
from trackmerge.model.records import (
    ALONE,
    MAX_KEYS_PER_JOB,
    MAX_KEYS_PER_RANK,
    PART_SHIFT,
    POINT,
    SHARE,
    UNLABELLED,
    Key,
    Points,
    Scope,
    Table,
)
from trackmerge.model.visits import Visits

_POINTS_PER_BATCH = 20_000
_SHARES_PER_BATCH = 200_000
_KEYS_FORGOTTEN_AT_ONCE = MAX_KEYS_PER_JOB // 4
# Keys that a lagging rank may still send stay beyond the job's limit, up to this many in all.
_MAX_RECENT_KEYS = 2 * MAX_KEYS_PER_JOB


class Merger:
    """Publishes a point once no rank is expected to add to it, and again if a late value changes it."""

    def __init__(self, roster: Roster) -> None:
        self.numbering = Numbering()
        self.dropped = 0  # Values that came after their point had left the history, or have no key.
        self.inbox = Inbox()
        self._roster = roster
        self._visits: dict[int, Visits] = defaultdict(Visits)
        self._visits_at_checkpoint: dict[int, Visits] = {}
        self._open: dict[int, Sent] = {}
        self._pending = Pending()
        self._due: Table = np.empty(0, places.PLACE)  # No cell is collected until these are published.
        self._history = History(len(roster.ranks), self.numbering)
        self._taken_over = -math.inf  # Frames that were received by then are being replayed.
        self._forget_at = MAX_KEYS_PER_JOB  # The number of keys at which old ones are next forgotten.
        self._once = Once()

    def add(self, rank: int, numbers: Table, finished: Cells, still_open: Cells, now: float) -> None:
        """Queues one frame's cells. `numbers` has the job's number for each of the frame's keys."""
        if finished.keys:
            self.inbox.add((rank, numbers, finished), now)
        if still_open.keys:
            self._open[rank] = (rank, numbers, still_open)
        else:
            self._open.pop(rank, None)

    def seal(self, rank: int) -> None:
        """The rank's open cells count as they are."""
        if rank in self._open:
            self.inbox.add(self._open.pop(rank), self._roster.ranks[rank].caught_up)

    def publish(self, now: float, *, everything: bool = False) -> Iterator[Points]:
        """Yields the points that are ready, or with `everything` all that is known, in batches.

        Each takes a bounded time, and may be empty. The caller may stop after any, and a later call goes on there.
        """
        expected, caught_up = self._roster.expected(), self._roster.caught_up()
        if everything or len(expected) < len(self._roster.ranks):
            # A rank that will send nothing more cannot finish its open cells.
            for rank in [rank for rank in self._open if everything or not self._roster.ranks[rank].expected]:
                self.seal(rank)
        yield from self._merge_due()
        still_open = OpenCells(list(self._open.values()))
        while True:
            self._collect(now)
            oldest = self.inbox.oldest()
            self._history.keeps_all &= oldest <= self._taken_over
            overdue = min(caught_up, oldest, now) - self.lag_allowed
            self._history.expire(overdue)
            if len(self.numbering) >= self._forget_at:
                self._forget_keys(overdue)
            if everything and not self.inbox.size:
                self._due = self._pending.table["place"][np.argsort(self._pending.table["serial"])]
            elif self._pending:
                self._due = self._ready(expected, min(caught_up, oldest), still_open)
            yield from self._merge_due()
            if not self.inbox.size:
                return
            yield Points.empty()

    @property
    def lag_allowed(self) -> float:
        """For how long a point that lacks a rank is sure to be kept."""
        return self._roster.patience + JOIN_WAIT

    @property
    def behind(self) -> bool:
        return bool(self.inbox.size or len(self._due))

    @property
    def idle(self) -> bool:
        return not (self.inbox.size or self._pending or self._open)

    def lacks_a_rank(self, points: Points) -> bool:
        """Whether a rank that lags may still add to any of these points."""
        short = points.table["count"] < len(self._roster.ranks)
        return bool(
            short.any()
            and points.where_key(lambda key: not key.sampled and key.subject != ALONE)[short].any()
        )

    def unmerged(self) -> int:
        """How many values have been added, but not published."""
        cells = self.inbox.size + sum(len(data) for _, _, data in self._open.values())
        return cells + int(self._pending.table["count"].sum())

    def lowest_step(self) -> int | None:
        """Of the points that are pending or open in some rank. Samples have no step."""
        pending = self._pending.table
        scopes = self.numbering.traits["scope"].take(places.split(pending["place"])[0])
        still_open = np.frombuffer(b"".join(cells.calls for _, _, cells in self._open.values()), CALL)
        steps = np.concatenate([pending["step"][scopes <= Scope.DERIVED], still_open["step"]])
        steps = steps[steps > UNLABELLED // 2]
        return int(steps.min()) if len(steps) else None

    def settled(self) -> float:
        """Every cell that arrived before this time has been published, or repeated by a later frame."""
        heard = (self._roster.ranks[rank].caught_up for rank in self._open)
        return min(
            [self.inbox.oldest(), *heard, float(self._pending.table["received"].min(initial=math.inf))]
        )

    def dump_visits(self) -> list[tuple[Key, list[int]]]:
        """What a successor needs to tell a late value from a new one.

        Every checkpoint has this, so it is limited to the keys that were logged last.
        """
        latest = self.numbering.by_last_use()[0][-MAX_KEYS_PER_RANK:].tolist()
        return [(self.numbering.keys[number], self._visits[number].dump()) for number in latest]

    def load_visits(self, dumped: list[tuple[Key, list[int]]]) -> None:
        for key, numbers in dumped:
            number = self.numbering.number(key)
            self._visits[number] = Visits.load(numbers)
            self._visits_at_checkpoint[number] = Visits.load(numbers)
            self._history.begin_after(number, self._visits[number].highest)

    def restore(self, points: Points, now: float, *, visited: bool = False) -> None:
        """Takes back points that an earlier hub published.

        `visited` ones are in the loaded visits already. The frames of the others are about to be added again.
        """
        self._taken_over, self._history.keeps_all = now, not visited
        table, held = points.table, np.zeros(len(points.table), HELD)
        if not len(table):
            return
        keys, corrected = self.numbering.numbers(points.keys)[table["key"]], table["revision"] > 0
        held["place"], held["arrived"] = places.join(keys, table["visit"], table["slot"]), now
        for name in ("step", "time", "revision", *(["count"] if len(points.shares) else [])):
            held[name] = table[name]
        self._history.take(held["place"][corrected])
        if not visited:
            self._note_visits(keys[~corrected], table["slot"][~corrected])
        self.numbering.use(keys, now)
        shares = points.shares
        if not shares["weight"].all():
            # The history has samples as the ranks sent them, or a replayed one would look like a correction.
            shares = shares.copy()
            shares["weight"][shares["weight"] == 0] = 1.0
        self._history.remember(Bundle(held, shares))

    def _forget_keys(self, overdue: float) -> None:
        """Forgets the keys that were logged longest ago, apart from those with values that are not published yet."""
        unpublished = [
            *self.inbox.key_numbers(),
            *(numbers for _, numbers, _ in self._open.values()),
            places.split(self._pending.table["place"])[0],
        ]
        in_use = np.zeros(len(self.numbering.keys) + 1, bool)  # The last entry takes the -1 of a dropped key.
        for numbers in unpublished:
            in_use[numbers] = True
        numbers, last_used = self.numbering.by_last_use()
        idle = ~in_use[numbers]
        wanted = len(numbers) - MAX_KEYS_PER_JOB + _KEYS_FORGOTTEN_AT_ONCE
        allowed = max(int(np.count_nonzero(last_used[idle] < overdue)), len(numbers) - _MAX_RECENT_KEYS)
        forgotten = numbers[idle][: min(wanted, allowed)]
        if len(forgotten):
            self._history.forget(forgotten)
            self.numbering.forget(forgotten.tolist())
        for number in forgotten.tolist():
            self._visits.pop(number, None)
            self._visits_at_checkpoint.pop(number, None)
        self._forget_at = max(MAX_KEYS_PER_JOB, len(self.numbering) + _KEYS_FORGOTTEN_AT_ONCE)

    def _collect(self, now: float) -> None:
        """Moves one turn's cells from the inbox to their pending points. A point that was published is reopened."""
        if not self.inbox.size:
            return
        frames, moments = self.inbox.take()
        _, keys, order, starts, found = cells = group(frames)
        self.dropped += len(keys) - len(order)
        if not len(order):
            return
        self.numbering.use(places.split(found)[0], now)
        table, shares = np.empty(len(found), HELD), np.empty(len(keys), SHARE)
        ranks, shares["value"] = ranks_and_values(frames)
        shares["member"] = self._members(keys, ranks, cells.column("part"))
        shares["weight"] = cells.column("weight")
        table["place"], table["count"], table["revision"] = found, np.diff(starts, append=len(order)), -1
        table["step"] = np.maximum.reduceat(cells.column("step").take(order), starts)
        table["time"] = np.minimum.reduceat(cells.column("time").take(order), starts)
        table["arrived"] = max(moments) if self.inbox.size else now
        fresh, unknown = Bundle(table, shares.take(order)), self._pending.lacks(found)
        published = self._history.take(found[unknown])
        at, has_shares = np.searchsorted(found, published.table["place"]), published.table["count"] > 0
        unknown[at] = False
        late = self._past_horizon(found, unknown)
        late[at[~has_shares]] = True  # Without its earlier shares, a point cannot be corrected.
        if late.any():
            self._drop(fresh.where(late))
        self._pending.add(fresh.where(~late), published.where(has_shares), min(moments))

    def _members(self, keys: Table, ranks: Table, parts: Table) -> Table:
        members: Table = ranks | parts.astype(np.uint32) << PART_SHIFT
        by_node = np.flatnonzero((self.numbering.traits["scope"] == Scope.NODE_SAMPLE).take(keys))
        members[by_node] = [self._roster.ranks[rank].status.node for rank in ranks[by_node].tolist()]
        return members

    def _past_horizon(self, wanted: Table, among: Table) -> Table:
        """Which of these places were published, and have been forgotten."""
        late: Table = among & self._history.may_have_left(wanted)
        # A later visit may have been published while this one waited. In a replay, all since the checkpoint
        # is in the history, so only earlier visits can have left it.
        visits = self._visits_at_checkpoint if self._history.keeps_all else self._visits
        late[late] = [
            key in visits and visits[key].count(slot) > visit
            for key, visit, slot in zip(*(part.tolist() for part in places.split(wanted[late])), strict=True)
        ]
        return late

    def _drop(self, late: Bundle) -> None:
        owners = np.repeat(late.table["place"], late.table["count"]).tolist()
        self.dropped += len(set(zip(owners, late.shares["member"].tolist(), strict=True)))
        keys = places.split(late.table["place"])[0]
        named = keys[np.argmin(self.numbering.traits["scope"][keys])]  # One of the user's, if there is any.
        self._once.warn(
            "the hub is dropping values that came too long after their point was published. One of them is %r. "
            "health/dropped_values counts them.",
            self.numbering.keys[named].name,
        )

    def _ready(self, expected: list[int], caught_up: float, still_open: OpenCells) -> Table:
        if len(expected) < len(self._roster.ranks):
            expected = list({*expected, *self.inbox.ranks()})
        ranks = RankProgress(
            expected,
            everyone=len(expected) == len(self._roster.ranks),
            caught_up=caught_up,
            open=still_open,
            backlog=bool(self.inbox.size),
            replaying=self._history.keeps_all,
        )
        return ready(self._pending, self.numbering.traits, ranks)

    def _merge_due(self) -> Iterator[Points]:
        while len(batch := self._due[:_POINTS_PER_BATCH]):
            counts = self._pending.table["count"][np.searchsorted(self._pending.table["place"], batch)]
            batch = batch[columns.starts_of(counts) < _SHARES_PER_BATCH]
            self._due = self._due[len(batch) :]
            yield self._merge(batch)

    def _merge(self, batch: Table) -> Points:
        points, published, fresh = self._pending.pop(batch)
        latest, held = latest_shares(published, fresh), np.empty(len(points), HELD)
        for name in ("place", "step", "time", "arrived"):
            held[name] = points[name]
        held["count"] = np.bincount(latest.owners)
        changed = np.logical_or.reduceat(latest.changed, columns.starts_of(held["count"]))
        held["revision"] = points["revision"] + changed
        self._history.remember(Bundle(held, latest.shares))
        if not changed.any():
            return Points.empty()
        keys, _, slots = places.split(batch[changed & (points["published"] == 0)])
        self._note_visits(keys, slots)
        return self._summarised(
            Bundle(held, latest.shares).where(changed), latest.changes[changed[latest.owners]]
        )

    def _note_visits(self, keys: Table, slots: Table) -> None:
        for key, slot in zip(keys.tolist(), slots.tolist(), strict=True):
            self._visits[key].add(slot)

    def _summarised(self, points: Bundle, changes: Table) -> Points:
        table = np.zeros(len(points.table), POINT)
        keys, table["visit"], table["slot"] = places.split(points.table["place"])
        for name in ("revision", "count", "step", "time"):
            table[name] = points.table[name]
        traits = self.numbering.traits.take(keys)
        table["step"][(table["step"] < UNLABELLED // 2) & (traits["scope"] == Scope.DERIVED)] -= UNLABELLED
        numbers, table["key"] = np.unique(keys, return_inverse=True)
        shares = self._count_cards_once(points, traits["of_card"])
        summarise(table, shares, traits["op"])
        return Points([self.numbering.keys[number] for number in numbers.tolist()], table, shares, changes)

    def _count_cards_once(self, points: Bundle, of_card: Table) -> Table:
        """The shares, with weight 0 for each that repeats a lower member's reading of the same card."""
        if not (of_card.any() and self._roster.cards.any()):
            return points.shares
        owners = np.repeat(np.arange(len(of_card)), points.table["count"])
        readings = np.flatnonzero(of_card[owners])
        repeats = self._roster.cards.repeats(owners[readings], points.shares["member"][readings])
        shares = points.shares.copy()
        shares["weight"][readings[repeats]] = 0.0
        return shares
