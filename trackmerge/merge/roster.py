"""Which ranks the hub has heard from, and which it still waits for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from trackmerge.model.frames import Frame, Heartbeat, Origin, Receipt, frame_interval
from trackmerge.model.records import RankStatus

_LEAST_SILENCE = 3.0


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
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    @property
    def expected(self) -> bool:
        return self.status.state in ("awaited", "live")


class Roster:
    """One process holds each rank. A frame that is no newer than that rank's last changes nothing."""

    def __init__(self, world_size: int, stall_timeout: float, now: float) -> None:
        self.ranks = [Rank(RankStatus(rank), now, now) for rank in range(world_size)]
        self.last_step: int | None = None
        self.missing = 0  # Values in frames that an earlier hub took, and neither stored nor can have again.
        # Only past this is the silence of a live rank taken to mean anything.
        self.least_silence = max(_LEAST_SILENCE, 3 * frame_interval(world_size))
        self.patience = max(stall_timeout, self.least_silence)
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
        rank.heard, status.seen = now, wall
        if frame.sequence <= rank.sequence:
            return False
        if rank.origin != frame.origin:
            rank.origin, status.host, status.gpu = frame.origin, frame.origin.host, frame.origin.gpu
            status.node = self._node(frame.origin)
        rank.sequence, rank.dropped, rank.heartbeat = frame.sequence, frame.dropped, frame.heartbeat
        beat = frame.heartbeat
        status.step, status.phase = beat.step, beat.phase
        status.wrapped, status.startup = beat.wrapped, beat.startup
        status.loader, status.peak_flops = beat.loader, beat.peak_flops
        status.state = "closed" if frame.closed else "live"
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

    def lose(self, number: int) -> None:
        status = self.ranks[number].status
        status.state = "lost"
        self._newly_lost.append(status)

    def cut_off(self) -> None:
        """The job is ending. A rank that is blocked in a collective would have logged nothing more."""
        for rank in self.ranks[1:]:
            if rank.status.state == "live" and (rank.backlog or not rank.heartbeat.in_collective):
                rank.status.state = "cut off"
                self._newly_lost.append(rank.status)

    def handing_over(self, now: float) -> bool:
        """Whether some rank is still sending values that it has queued."""
        return any(r.backlog and r.expected and now - r.heard < self.least_silence for r in self.ranks)

    def take_lost(self) -> list[RankStatus]:
        """The ranks that were lost or cut off since the last call."""
        lost, self._newly_lost = self._newly_lost, []
        return lost

    def expected(self) -> list[int]:
        return [rank.status.rank for rank in self.ranks if rank.expected]

    def caught_up(self) -> float:
        """Every expected rank has delivered all that it had logged at this time."""
        return min((rank.caught_up for rank in self.ranks if rank.expected), default=math.inf)

    def dropped(self) -> int:
        return sum(rank.dropped for rank in self.ranks)

    def _node(self, origin: Origin) -> int:
        if origin.node is not None:
            return origin.node
        return self._nodes.setdefault(origin.host, len(self._nodes))

    def name_first_node(self, host: str) -> None:
        """Rank 0's host is node 0, whoever connects first."""
        self._nodes[host] = 0
