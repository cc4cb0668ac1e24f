"""Holds rank 0's calls until their merged values are known, and gives them out in their order.

A call names the points to which it has added. If several calls have added to one point, it goes with the last. A point
that no call names, because only other ranks have logged it, is a *stray*. It goes with the call at its step, or gets a
call of its own.

Time here is that of the records, so reading them again gives the same result.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

import msgspec

from trackmerge.model.run_calls import Horizon, Order, RunCall
from trackmerge.publish.ordered.points import Point

_LEAST_WAIT = 2.0  # For the frames that the other ranks have not sent yet.
LONGEST_WAIT = 30.0  # For anything but the call's own points.
_CALL_WAIT = (
    600.0  # For a call that is expected: a point of rank 0 has one, and a stray may while rank 0 steps.
)
_SLACK = 5.0  # Points are given up in batches, so that the oldest are not searched for in every record.

_Where = tuple[str, int, int, int]  # A point's name, op, slot and visit.


class Entry(msgspec.Struct, array_like=True):
    """A call whose turn has come, with the points that go with it."""

    call: RunCall
    points: list[Point]

    @property
    def names(self) -> list[str]:
        return [*self.call.names, *(point.key.name for point in self.points)]


class Waiting(msgspec.Struct):
    """`patience` is how long a call waits for a point of its own, which a rank may have dropped."""

    order: Order
    patience: float
    clock: float = 0.0
    serial: int = 0  # Of the latest call.
    stepped_at: float = 0.0  # When rank 0 last gave a step. Only while it gives none may strays lead the way.
    missed: int = 0  # Calls that the journal no longer had.
    unmerged_from: int | None = None  # As in the latest `Horizon`.
    calls: list[RunCall] = []
    claims: dict[_Where, int] = {}  # The serial of the last call that names each point.
    points: dict[_Where, Point] = {}  # Those that a call has named, or is expected to.
    strays: dict[_Where, Point] = {}

    @property
    def earliest(self) -> float:
        """No call that is still to be given out was made before this time."""
        return min(self.calls[0].time, self.clock) if self.calls else self.clock

    def add_call(self, call: RunCall) -> None:
        if call.serial <= self.serial:
            return
        self.missed += call.serial - self.serial - 1
        self.serial = call.serial
        self.calls.append(call)
        if call.step is not None or call.places:
            self.stepped_at = call.time
        for where in _named_by(call):
            self.claims[where] = call.serial
            if self.strays and where in self.strays:
                self.points[where] = self.strays.pop(where)

    def add_point(self, point: Point) -> bool:
        """Says no to the correction of a point that has been given out."""
        where = (point.key.name, int(point.key.op), point.slot, point.visit)
        self.clock = max(self.clock, point.time)
        if point.revision and where not in self.points and where not in self.strays:
            self.claims.pop(where, None)
            return False
        if where in self.claims or (self.order.has_calls and point.has_rank_zero):
            self.strays.pop(where, None)
            self.points[where] = point
        else:
            self.strays[where] = point
        return True

    def add_horizon(self, horizon: Horizon, time: float) -> None:
        self.clock, self.unmerged_from = max(self.clock, time), horizon.step

    def due(self, timed_up_to: int | None, *, complete: bool) -> Iterator[Entry]:
        """`timed_up_to` is the last step whose times are known, while the steps are being timed."""
        count = 0
        for call in self.calls:
            if not (complete or self._is_due(call, timed_up_to)):
                break
            count += 1
            yield from self._entries(call)
        del self.calls[:count]
        for where in _older(self.points, self.earliest - _CALL_WAIT, everything=complete):
            if where not in self.claims:
                self.strays[where] = self.points.pop(where)
        wait = LONGEST_WAIT if self.clock - self.stepped_at > LONGEST_WAIT else _CALL_WAIT
        overdue = _older(self.strays, self.earliest - wait, everything=complete)
        if overdue:
            # A key that is seldom logged comes late, and still belongs in one of these rows.
            last = max(self.strays[where].step for where in overdue)
            visits = {self.strays[where].visit for where in overdue}
            behind = [w for w, point in self.strays.items() if point.step <= last and point.visit in visits]
            yield from self._rows_for_strays(behind, keep_last=bool(self.order.axis) and not complete)

    def _is_due(self, call: RunCall, timed_up_to: int | None) -> bool:
        age, position = self.clock - call.time, call.position
        if any(
            self.claims.get(where) == call.serial and where not in self.points for where in _named_by(call)
        ):
            return age > self.patience
        if call.kind == "other" or age > LONGEST_WAIT:
            return True
        if position is None:
            return age > _LEAST_WAIT
        is_merged = self.unmerged_from is None or self.unmerged_from > position
        return age > _LEAST_WAIT and is_merged and (timed_up_to is None or timed_up_to >= position)

    def _entries(self, call: RunCall) -> Iterator[Entry]:
        own = [where for where in _named_by(call) if self.claims.get(where) == call.serial]
        for where in own:
            del self.claims[where]
        points = [self.points.pop(where) for where in own if where in self.points]
        if self.strays and (position := call.position) is not None:
            if self.order.axis:
                passed = joining = [where for where, point in self.strays.items() if point.step <= position]
            else:
                follows = call.time - self.stepped_at > LONGEST_WAIT
                passed = [
                    where
                    for where, point in self.strays.items()
                    if point.step < position or (follows and point.step > position and point.time < call.time)
                ]
                joining = [where for where, point in self.strays.items() if point.step == position]
            yield from self._rows_for_strays(passed, keep_last=bool(self.order.axis))
            # A key that has been at this step several times has the later values for later calls.
            first = {where[0]: where for where in reversed(joining) if where in self.strays}
            points += [self.strays.pop(where) for where in reversed(first.values())]
        yield Entry(call, points)

    def _rows_for_strays(self, chosen: list[_Where], *, keep_last: bool) -> Iterator[Entry]:
        """A call for each step. Under a framework a key's last value is kept for the framework's next row."""
        if keep_last:
            last = set({where[0]: where for where in chosen}.values())
            chosen = [where for where in chosen if where not in last]
        points = sorted(map(self.strays.pop, chosen), key=_place)
        for (_, step), together in groupby(points, _place):
            own = list(together)
            time = max(point.time for point in own)
            yield Entry(RunCall("tracker", time, None if self.order.axis else step, at=step), own)


def _place(point: Point) -> tuple[int, int]:
    return point.visit, point.step


def _named_by(call: RunCall) -> Iterator[_Where]:
    return ((name, place.op, place.slot, place.visit) for place in call.places for name in place.names)


def _older(points: dict[_Where, Point], time: float, *, everything: bool) -> list[_Where]:
    if not points or not (everything or next(iter(points.values())).time < time - _SLACK):
        return []
    return [where for where, point in points.items() if everything or point.time < time]
