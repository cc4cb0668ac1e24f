"""Which ranks the hub has heard from, which it still waits for, and which cards they read."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from trackmerge.model import columns
from trackmerge.model.frames import CARD, Crash, Death, Frame, Heartbeat, Origin, Receipt, frame_interval
from trackmerge.model.rank_status import RankStatus
from trackmerge.model.records import PART_SHIFT, Seat, Table

_LEAST_SILENCE = 3.0
_WITNESS = 2.5  # Seconds for a witness to start and to be heard.
_EXPECTED = ("awaited", "live")  # The states of a rank that may still send values.


@dataclass(slots=True)
class Rank:
    """Times are on the hub's own clock, which stands still while the hub is not running."""

    status: RankStatus
    heard: float
    caught_up: float  # When it last sent a frame with nothing queued behind it.
    origin: Origin | None = None
    sequence: int = -1
    dropped: int = 0
    cells: int = 0  # The finished ones in all its frames so far.
    backlog: bool = False
    death: Death | None = None
    lost: float | None = None  # When the hub noticed.
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    @property
    def expected(self) -> bool:
        return self.status.state in _EXPECTED


class SharedCards:
    """Knows which members read the same card. A member is a rank, or one card of a rank that has several.

    It does work only when a rank's cards change, and for each sample only in a job that shares some.
    """

    def __init__(self) -> None:
        self._cards: dict[int, tuple[int, int]] = {}  # Each member's node, and its card's id there.
        # The members that share a card in rising order, and for each the lowest member on its card.
        self._sharing: tuple[Table, Table] | None = None

    def assign(self, rank: int, node: int, cards: bytes) -> None:
        """A part that the rank no longer reads keeps its card, since its last samples may still be pending."""
        for part, card in np.frombuffer(cards, CARD, min(len(cards) // CARD.itemsize, 256)).tolist():
            self._cards[rank | part << PART_SHIFT] = node, card
            self._sharing = None

    def any(self) -> bool:
        return bool(len(self._shared()[0]))

    def repeats(self, points: Table, members: Table) -> Table:
        """The indices of the shares whose card an earlier share of the same point has read already."""
        sharing, cards = self._shared()
        at, indices = columns.find(sharing, members)
        _, firsts = np.unique(points[indices] << 32 | cards[at], return_index=True)
        return np.delete(indices, firsts)

    def _shared(self) -> tuple[Table, Table]:
        if self._sharing is None:
            readers = defaultdict(list)
            for member, card in sorted(self._cards.items()):
                readers[card].append(member)
            pairs = [(member, group[0]) for group in readers.values() if len(group) > 1 for member in group]
            table = np.array(sorted(pairs), np.int64).reshape(-1, 2)
            self._sharing = table[:, 0].copy(), table[:, 1].copy()
        return self._sharing


class Roster:
    """One process holds each rank. A frame that is no newer than that rank's last changes nothing."""

    def __init__(self, world_size: int, stall_timeout: float, now: float) -> None:
        self.ranks = [Rank(RankStatus(rank), now, now) for rank in range(world_size)]
        self.last_step: int | None = None
        self.missing = 0  # Values in frames that an earlier hub took, and neither stored nor can have again.
        # Only past this is the silence of a live rank taken to mean anything.
        self.least_silence = max(_LEAST_SILENCE, 3 * frame_interval(world_size))
        self.patience = max(stall_timeout, self.least_silence)
        self.on_nccl = False  # Then a rank that only waits for the others can fall silent, and be aborted.
        self.crashes: dict[int, Crash] = {}  # The errors with which ranks have ended.
        self.stalled_for = 0.0  # Seconds, once a stall has been found in which no rank is at work.
        self.is_ending = False  # The ranks have been told to exit, so their errors and losses mean nothing.
        self.cards = SharedCards()
        self.seats: dict[int, Seat] = {}  # By member.
        self._newly_lost: list[RankStatus] = []
        self._nodes: dict[str, int] = {}
        self._host_samplers: dict[int, Rank] = {}

    def recall(self, statuses: list[RankStatus], receipts: list[Receipt]) -> None:
        """Takes over what an earlier hub knew."""
        for rank, status in zip(self.ranks, statuses, strict=False):
            rank.status = status
            if status.host:
                self._nodes.setdefault(status.host, status.node)
        for rank, receipt in zip(self.ranks, receipts, strict=False):
            rank.sequence, rank.cells, rank.dropped = receipt.sequence, receipt.cells, receipt.dropped
            if receipt.closed:
                rank.status.state = "closed"

    def receipts(self) -> list[Receipt]:
        return [Receipt(r.sequence, r.cells, r.dropped, r.status.state == "closed") for r in self.ranks]

    def admits(self, origin: Origin) -> bool:
        """False for a rank outside the job, and for a second process that claims a rank."""
        if not 0 <= origin.rank < len(self.ranks):
            return False
        known = self.ranks[origin.rank].origin
        return known is None or (known.pid, known.host) == (origin.pid, origin.host)

    def has_met(self, origin: Origin) -> bool:
        return self.admits(origin) and self.ranks[origin.rank].origin is not None

    def hear(self, frame: Frame, now: float, wall: float) -> bool:
        """Notes a frame, and says whether it is new."""
        rank = self.ranks[frame.origin.rank]
        status = rank.status
        rank.heard, status.seen = rank.heard if frame.death else now, wall
        if frame.sequence <= rank.sequence:
            return False
        if rank.origin != frame.origin:
            rank.origin, status.host, status.gpu = frame.origin, frame.origin.host, frame.origin.gpu
            status.node = self._node(frame.origin)
            self.cards.assign(status.rank, status.node, frame.origin.cards)
            for part, card in frame.origin.card_numbers:
                self.seats[status.rank | part % 256 << PART_SHIFT] = Seat(status.node, card)
        rank.sequence, rank.dropped, rank.heartbeat = frame.sequence, frame.dropped, frame.heartbeat
        if frame.crash:
            self.crashes.setdefault(status.rank, frame.crash)
            status.raised = True
        beat = frame.heartbeat
        self.on_nccl = self.on_nccl or beat.nccl_timeout > 0
        status.step, status.phase = beat.step, beat.phase
        status.wrapped, status.startup = beat.wrapped, beat.startup
        status.loader, status.peak_flops = beat.loader, beat.peak_flops
        status.instrumented, status.counts_from_zero = bool(beat.model), beat.counts_from_zero
        if frame.death:
            rank.death = frame.death
            self.lose(status.rank, now)
        else:
            status.state, rank.lost = "closed" if frame.closed else "live", None
        self.missing += max(frame.before - rank.cells, 0)
        rank.cells = max(frame.before, rank.cells) + len(frame.finished)
        rank.backlog = frame.backlog
        if not frame.backlog:
            rank.caught_up = now
        if status.step is not None and (self.last_step is None or status.step > self.last_step):
            self.last_step = status.step
        return True

    def samples_host(self, number: int) -> bool:
        """One live rank of each node reads the host's stats."""
        rank = self.ranks[number]
        holder = self._host_samplers.get(rank.status.node)
        if holder is None or not holder.expected or number == 0:
            holder = self._host_samplers[rank.status.node] = rank
        return holder is rank

    def expire(self, now: float) -> None:
        """Stops waiting for ranks that have been silent for the stall timeout."""
        for rank in self.ranks:
            if now - rank.heard > self.patience and rank.expected:
                rank.status.state = "silent"

    def quiet(self, now: float) -> list[int]:
        """Ranks that should have sent something by now, and may be dead."""
        return [
            rank.status.rank
            for rank in self.ranks
            if now - rank.heard > self.least_silence
            and rank.status.host
            and rank.status.state in ("live", "silent")
        ]

    def lose(self, number: int, now: float) -> None:
        rank = self.ranks[number]
        if rank.status.state != "lost":
            rank.status.state, rank.lost = "lost", now
            self._newly_lost.append(rank.status)

    def awaits_witness(self, now: float) -> bool:
        """Whether the cause of a recent loss may still be on its way."""
        ranks = (self.ranks[status.rank] for status in self._newly_lost)
        return any(
            r.heartbeat.watched and not r.death and r.lost is not None and now - r.lost < _WITNESS
            for r in ranks
        )

    def cut_off(self) -> None:
        """The job is ending. A rank that is blocked in a collective would have logged nothing more."""
        for rank in self.ranks[1:]:
            is_blocked = rank.heartbeat.in_collective or rank.heartbeat.waiting
            if rank.status.state == "live" and (rank.backlog or not is_blocked):
                rank.status.state = "cut off"
                self._newly_lost.append(rank.status)

    def handing_over(self, now: float) -> bool:
        """Whether some rank is still sending values that it has queued."""
        return any(r.backlog and r.expected and now - r.heard < self.least_silence for r in self.ranks)

    def is_heard(self) -> bool:
        """Whether every rank that is expected has sent all that it had."""
        return all(r.status.state == "live" and not r.backlog for r in self.ranks if r.expected)

    def take_lost(self) -> list[RankStatus]:
        """The ranks that were lost or cut off since the last call."""
        lost, self._newly_lost = self._newly_lost, []
        return lost

    def expected(self) -> list[int]:
        return [rank.status.rank for rank in self.ranks if rank.status.state in _EXPECTED]

    def any_ended(self) -> bool:
        return any(rank.status.state in ("closed", "lost", "cut off") for rank in self.ranks)

    def caught_up(self) -> float:
        """Every expected rank has delivered all that it had logged at this time."""
        times = [rank.caught_up for rank in self.ranks if rank.status.state in _EXPECTED]
        return min(times, default=math.inf)

    def dropped(self) -> int:
        return sum(rank.dropped for rank in self.ranks)

    def _node(self, origin: Origin) -> int:
        if origin.node is not None:
            return origin.node
        return self._nodes.setdefault(origin.host, len(self._nodes))

    def name_first_node(self, host: str) -> None:
        """Rank 0's host is node 0, whoever connects first."""
        self._nodes[host] = 0
