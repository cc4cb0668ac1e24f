"""Each rank's last readings of its memory, for the text of a finding."""

from __future__ import annotations

import numpy as np

from trackmerge.model.rank_status import RankStatus
from trackmerge.model.records import RANK_MASK, Points, Table

_OF_THE_NODE = "host/memory_percent"
_WORDS = {
    "gpu/memory_allocated_gib": "{:,.1f} GiB allocated",
    "gpu/memory_reserved_gib": "{:,.1f} GiB reserved",
    "gpu/memory_peak_gib": "{:,.1f} GiB at the peak",
    "gpu/memory_used_gib": "{:,.1f} GiB in use on the card",
    "process/memory_gib": "{:,.1f} GiB of host memory",
    "process/workers_memory_gib": "{:,.1f} GiB in its loader workers",
    _OF_THE_NODE: "{:.0f}% of the node's memory in use",
}


class LastReadings:
    """It must `observe` all points."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._latest: dict[str, Table] = {}

    def observe(self, points: Points | None) -> None:
        if points is None or not len(points.shares):
            return
        wanted = np.flatnonzero(points.where_key(lambda key: key.sampled and key.name in _WORDS)).tolist()
        bounds = points.bounds() if wanted else []
        for index in wanted:
            name = points.keys[points.table["key"][index]].name
            shares = points.shares[bounds[index] : bounds[index + 1]]
            latest = self._latest.setdefault(name, np.full(self._world_size, np.nan))
            latest[(shares["member"] & RANK_MASK) % self._world_size] = shares["value"]

    def describe(self, rank: RankStatus) -> str:
        members = {
            name: rank.node % self._world_size if name == _OF_THE_NODE else rank.rank for name in self._latest
        }
        values = ((_WORDS[name], self._latest[name][members[name]]) for name in _WORDS if name in members)
        readings = [words.format(value) for words, value in values if np.isfinite(value)]
        return f"Its last memory readings: {', '.join(readings)}." if readings else ""
