"""Averages the time of each function over the ranks."""

from __future__ import annotations

from collections import defaultdict

from trackmerge.model.code import Code, Place, largest

# A mean is given more rarely as the run gets older, and as it has more ranks.
_LEAST_INTERVAL, _MOST_INTERVAL = 1.0, 60.0
_SHARE_OF_AGE = 0.02
_SECONDS_A_RANK = 0.005


class Functions:
    """Each rank sends its totals so far, so a frame that is lost or repeated does no harm."""

    def __init__(self, now: float) -> None:
        self._by_rank: dict[int, list[Code]] = {}
        self._began = self._given = now
        self._has_news = False

    def hear(self, rank: int, code: list[Code]) -> None:
        self._has_news |= bool(code) and code != self._by_rank.get(rank)
        self._by_rank[rank] = code

    def take(self, now: float, *, closing: bool) -> list[Code]:
        """The means, if they have changed and are due."""
        wanted = max(
            _SHARE_OF_AGE * (now - self._began), _SECONDS_A_RANK * len(self._by_rank), _LEAST_INTERVAL
        )
        if not self._has_news or not (closing or now - self._given >= min(wanted, _MOST_INTERVAL)):
            return []
        self._has_news, self._given = False, now
        seconds: dict[tuple[Place, str], float] = defaultdict(float)
        for code in self._by_rank.values():
            for each in code:
                seconds[each.place, each.part] += each.seconds / len(self._by_rank)
        return largest(seconds)
