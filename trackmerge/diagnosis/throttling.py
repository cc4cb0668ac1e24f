"""The GPU readings that can explain why a rank is slow."""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np

from trackmerge.model.records import RANK_MASK, Points, Table

_THROTTLE_REASONS = {
    "gpu/throttled_thermal": "heat",
    "gpu/throttled_power": "its power limit",
    "gpu/throttled_hardware": "a hardware slowdown",
}
_CLOCK = "gpu/sm_clock_mhz"
_SAMPLES_KEPT = 10
_THROTTLED_SHARE = 0.3
_SLOW_CLOCK = 0.95


class Throttling:
    """Keeps the latest GPU samples that can explain why a rank is slow, for the text of a straggler's finding."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[Table]] = defaultdict(lambda: deque(maxlen=_SAMPLES_KEPT))

    def observe(self, points: Points) -> None:
        wanted = np.array([key.sampled and key.name in (*_THROTTLE_REASONS, _CLOCK) for key in points.keys])
        indices = np.flatnonzero(wanted[points.table["key"]]).tolist()
        bounds = points.bounds() if indices else []
        for index in indices:
            name = points.keys[points.table["key"][index]].name
            self._recent[name].append(points.shares[bounds[index] : bounds[index + 1]].copy())

    def describe(self, rank: int, peers: list[int]) -> str:
        """A sentence or two, or nothing if the rank's GPU is not known to be held back more than its peers'."""
        flags = {reason: self._readings(name, rank, peers) for name, reason in _THROTTLE_REASONS.items()}
        reasons = [
            reason
            for reason, (own, others) in flags.items()
            if len(own) and len(others) and own.mean() - others.mean() >= _THROTTLED_SHARE
        ]
        sentences = [f"Its GPU is throttled by {' and '.join(reasons)}."] if reasons else []
        own, others = self._readings(_CLOCK, rank, peers)
        if len(own) and len(others) and np.median(own) < _SLOW_CLOCK * np.median(others):
            sentences.append(
                f"Its GPU runs at {np.median(own):,.0f} MHz, the others at {np.median(others):,.0f}."
            )
        return " ".join(sentences)

    def _readings(self, name: str, rank: int, peers: list[int]) -> tuple[Table, Table]:
        """The rank's own, and those of its peers."""
        if not self._recent[name]:
            return np.empty(0), np.empty(0)
        shares = np.concatenate(self._recent[name])
        shares = shares[np.isin(shares["member"] & RANK_MASK, peers)]
        own = shares["member"] & RANK_MASK == rank
        return shares["value"][own], shares["value"][~own]
