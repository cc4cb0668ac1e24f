"""When the job last made progress."""

from __future__ import annotations

import math
from collections import deque

from trackmerge.merge.roster import Roster

# A gap stays "recent" for this long, or for so many times its own length.
_GAP_MEMORY, _GAP_MEMORY_FACTOR = 600.0, 50
_JITTER = 0.25  # A frame's time on the way makes one moment of progress look like several.


class Progress:
    """Follows when the job last made progress, and how long it has recently gone without.

    Progress is a log, a call of the model, a timed block, bytes moved or a stack that changes, on any rank. So is
    joining the job.
    """

    def __init__(self, roster: Roster) -> None:
        self.latest = -math.inf
        self.begun = False  # Some rank has logged or timed something.
        self._roster = roster
        self._joined = 0
        self._gaps: deque[tuple[float, float]] = deque()  # Length and end; each is longer than the next.

    @property
    def longest_gap(self) -> float:
        return self._gaps[0][0] if self._gaps else 0.0

    def follow(self, now: float) -> float | None:
        """If there has been progress since the last call, returns how long the job had gone without."""
        latest, joined, begun = -math.inf, 0, self.begun
        for rank in self._roster.ranks:
            beat, joined = rank.heartbeat, joined + bool(rank.origin)
            if beat.idle is not None:
                latest, self.begun = max(latest, rank.heard - beat.idle), True
            if beat.since_io is not None:
                latest = max(latest, rank.heard - beat.since_io)
        if joined > self._joined and not self.begun:
            latest, self._joined = now, joined
        if latest <= self.latest + _JITTER:
            return None
        gap, gaps, self.latest = latest - self.latest, self._gaps, latest
        if begun and gap < math.inf:
            while gaps and gaps[-1][0] <= gap:
                gaps.pop()
            gaps.append((gap, latest))
        # Gaps age by progress, so that none is forgotten while the next one is under way.
        while gaps and latest - gaps[0][1] > max(_GAP_MEMORY, _GAP_MEMORY_FACTOR * gaps[0][0]):
            gaps.popleft()
        return gap
