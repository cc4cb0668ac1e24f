"""Keeps everything but the merged curves within a number of values a minute.

A token bucket holds one minute's worth. While it lasts, every value goes out. When it runs low, each key's
values are held and sent as windows, from which each series keeps its lowest and highest value at the steps
where they occurred. Samples are served first, but cannot starve per-step detail entirely.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_STEP_SHARE = 0.2  # The part of the budget that per-step detail gets even when samples want it all.
_MAX_HELD = 256


class Piece(NamedTuple):
    """Values of one point. `turn` separates points that share a step: later visits and corrections."""

    step: int | None
    time: float
    turn: tuple[int, int]
    values: dict[str, float]


class _Queue:
    """Held pieces by key, the key that has waited longest first."""

    def __init__(self) -> None:
        self.held: dict[str, list[Piece]] = {}
        self.widths: dict[str, int] = {}
        self.window_cost = 0  # An upper bound on one window of every key.

    def add(self, name: str, piece: Piece) -> None:
        self.held.setdefault(name, []).append(piece)
        growth = len(piece.values) - self.widths.get(name, 0)
        if growth > 0:
            self.widths[name] = len(piece.values)
            self.window_cost += 2 * growth

    def take(self, allowance: float, largest: float) -> tuple[list[Piece], bool]:
        """Pieces that fit the allowance, and whether any were thinned. No window exceeds `largest`."""
        if sum(map(cost, self.held.values())) <= allowance:
            taken = [piece for pieces in self.held.values() for piece in pieces]
            self.held.clear()
            return taken, False
        windows = max(1, int(allowance // sum(2 * self.widths[name] for name in self.held)))
        taken, thinned = [], False
        for name, pieces in list(self.held.items()):
            if allowance < min(self.widths[name], largest):
                break
            kept = _in_windows(pieces, windows)
            if cost(kept) > 2 * windows * self.widths[name]:  # A NaN is kept besides the two extremes.
                kept = _in_windows(pieces, max(1, windows * 2 // 3))
            if cost(kept) > largest and cost(whole := thin(kept)) > largest:
                kept = _cut(whole, largest)
            if cost(kept) > allowance:
                break
            allowance -= cost(kept)
            thinned |= cost(kept) < cost(pieces)
            taken += kept
            del self.held[name]
        for name, pieces in self.held.items():
            if len(pieces) > _MAX_HELD + 2 * self.widths[name]:
                self.held[name] = thin(pieces)
        return taken, thinned


class Budget:
    def __init__(self, per_minute: int, now: float) -> None:
        self.thinned = False
        self._capacity = self._tokens = float(per_minute)
        self._owed = 0.0  # Tokens set aside for per-step detail that is waiting.
        self._last = now
        self._samples, self._steps = _Queue(), _Queue()

    def add(self, name: str, piece: Piece) -> None:
        (self._samples if piece.step is None else self._steps).add(name, piece)

    def take(self, now: float, *, closing: bool = False) -> list[Piece]:
        income = (now - self._last) * self._capacity / 60
        self._last, self._tokens = now, min(self._capacity, self._tokens + income)
        # The reserve pays for the windows that are open when the run ends, so that a last spike is kept.
        reserve = min(self._samples.window_cost + self._steps.window_cost, self._capacity / 3)
        largest = self._capacity / 4
        if closing:
            aside = min(self._steps.window_cost, self._tokens / 2) if self._steps.held else 0
            samples = self._spend(self._samples, self._tokens - aside, largest)
            steps = self._spend(self._steps, self._tokens, largest)
            self.thinned |= bool(self._samples.held or self._steps.held)
            return samples + steps
        self._owed = min(self._owed + income * _STEP_SHARE, largest) if self._steps.held else 0.0
        samples = self._spend(self._samples, self._tokens - reserve - self._owed, largest)
        spare = self._tokens - reserve - min(2 * self._samples.window_cost, largest)
        owed = min(self._owed, self._tokens - reserve)
        steps = self._spend(self._steps, owed if self._samples.held else max(spare, owed), largest)
        self._owed = max(0.0, self._owed - cost(steps))
        return samples + steps

    def _spend(self, queue: _Queue, allowance: float, largest: float) -> list[Piece]:
        if not queue.held:
            return []
        taken, thinned = queue.take(allowance, largest)
        self._tokens -= cost(taken)
        self.thinned |= thinned
        return taken


def cost(pieces: list[Piece]) -> int:
    return sum(len(piece.values) for piece in pieces)


def thin(pieces: list[Piece]) -> list[Piece]:
    """The extremes of each series in one window. Thinning a thinned window changes nothing."""
    if len(pieces) == 1:
        return pieces
    lows: dict[str, tuple[float, int]] = {}
    highs: dict[str, tuple[float, int]] = {}
    odd: dict[str, tuple[float, int]] = {}  # Kept apart, so that a NaN does not displace the spike before it.
    for index, piece in enumerate(pieces):
        for name, value in piece.values.items():
            if not math.isfinite(value):
                odd.setdefault(name, (value, index))
            elif name not in lows:
                lows[name] = highs[name] = (value, index)
            elif value >= highs[name][0]:
                highs[name] = (value, index)
            elif value < lows[name][0]:
                lows[name] = (value, index)
    kept: dict[int, dict[str, float]] = {}
    for extremes, useless in ((lows, ("/max",)), (highs, ("/min",)), (odd, ())):
        for name, (value, index) in extremes.items():
            flat = extremes is lows and value == highs[name][0] and not name.endswith("/min")
            if flat or name.endswith((*useless, "_rank")):
                continue
            values = kept.setdefault(index, {})
            values[name] = value
            # The rank that holds an extreme means something only beside that extreme.
            if (holder := name + "_rank") in pieces[index].values:
                values[holder] = pieces[index].values[holder]
    return [pieces[index]._replace(values=kept[index]) for index in sorted(kept)]


def _in_windows(pieces: list[Piece], windows: int) -> list[Piece]:
    size = math.ceil(len(pieces) / windows)
    return [piece for at in range(0, len(pieces), size) for piece in thin(pieces[at : at + size])]


def _cut(pieces: list[Piece], limit: float) -> list[Piece]:
    """For a window that no bucket could pay for: the summaries, the highest value first."""
    order = ("max", "max_rank", "min", "min_rank", "nonfinite", "mean", "sum", "count")
    ranked = sorted(
        (order.index(ending), index, name)
        for index, piece in enumerate(pieces)
        for name in piece.values
        if (ending := name.rpartition("/")[2]) in order
    )
    kept: dict[int, dict[str, float]] = {}
    for _, index, name in ranked[: int(limit)]:
        kept.setdefault(index, {})[name] = pieces[index].values[name]
    return [pieces[index]._replace(values=kept[index]) for index in sorted(kept)]
