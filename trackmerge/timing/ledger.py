"""Shares the time outside compute among the functions that took it.

Durations come from spans, and names from samples. Most stretches are too short to have a sample. So those at the same
place in the step are pooled, and the pool's measured time is shared out by the samples that fell in it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from trackmerge.model.code import Code, Place, largest
from trackmerge.timing.step import Sample, Stretch

_LONG_MS = 250.0  # A stretch of this length is named by its own samples.
_POOLED_SAMPLES = 16
_MEMORY = 0.9  # What is left of a pool's earlier shares of compute after each sample.
_MAX_POOLS = 256
_MAX_PLACES = 1_024

_Seconds = dict[tuple[Place, str], float]


class _Pool:
    """Short stretches of one part."""

    def __init__(self, part: str) -> None:
        self.part, self.ms = part, 0.0
        self.samples: list[Sample] = []
        self.computing = self.seen = 0.0  # Fading counts of the latest samples.


class Ledger:
    """The seconds of each function, since the start."""

    def __init__(self) -> None:
        self._pools: dict[Hashable, _Pool] = {}
        self._seconds: _Seconds = defaultdict(float)

    def add(self, stretch: Stretch, part: str, where: Hashable, *, may_compute: bool) -> None:
        """With `may_compute`, it takes the share that the samples show to be compute out of the stretch's `host`."""
        if (pool := self._pools.get((part, where))) is None:
            where = where if len(self._pools) < _MAX_POOLS else None
            pool = self._pools.setdefault((part, where), _Pool(part))
        samples, is_long = stretch.samples, stretch.host >= _LONG_MS
        if may_compute:
            if samples:
                own = tuple(sample for sample in samples if not sample.computes)
                stretch.host *= _weight(own) / _weight(samples)
                for sample in () if is_long else samples:
                    pool.computing = _MEMORY * pool.computing + sample.computes
                    pool.seen = _MEMORY * pool.seen + 1
                samples = stretch.samples = own
            elif pool.seen:
                stretch.host *= 1 - pool.computing / pool.seen
            elif stretch.issued:
                stretch.host = 0.0
        if is_long and samples:
            self._share_out(self._seconds, part, stretch.host, list(samples))
            return
        pool.ms += stretch.host
        if samples:
            pool.samples += samples
            if len(pool.samples) >= _POOLED_SAMPLES:
                self._share_out(self._seconds, part, pool.ms, pool.samples)
                pool.ms, pool.samples = 0.0, []

    def largest(self) -> list[Code]:
        if len(self._seconds) > _MAX_PLACES:
            for key in sorted(self._seconds, key=self._seconds.__getitem__)[: _MAX_PLACES // 2]:
                del self._seconds[key]
        seconds = defaultdict(float, self._seconds)
        for pool in self._pools.values():
            self._share_out(seconds, pool.part, pool.ms, pool.samples)
        return largest(seconds)

    @staticmethod
    def _share_out(seconds: _Seconds, part: str, ms: float, samples: list[Sample]) -> None:
        whole = _weight(samples)
        for sample in samples:
            seconds[sample.place, part] += ms / 1000 * sample.weight / whole


def _weight(samples: tuple[Sample, ...] | list[Sample]) -> float:
    return sum(sample.weight for sample in samples)
