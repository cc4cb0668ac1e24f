"""Decides in which row of the run each call lands.

It follows W&B's rules: there is one counter and one open row, a call with a higher step ends that row, and a call
with no step commits it. So the rows are those of the same calls without us. It differs only where W&B would discard a
call, because its step is behind the counter:

- A step that an earlier attempt has logged is a *replay*, and goes to the companion run.
- Any other such call is *held*, and is fitted into the next row that lacks its keys, on an axis that has its step.
  If a key has more values than there are rows, further rows are made. Rows may then have higher numbers than steps,
  and the keys in them go on the axis `trackmerge/step`, which every row has for that purpose.
"""

from __future__ import annotations

from collections import Counter

import msgspec

from trackmerge.model import keys
from trackmerge.model.records import Series, SeriesRow, Turn
from trackmerge.model.run_calls import Order, RunCall
from trackmerge.publish.ordered.points import Point
from trackmerge.publish.ordered.riders import Riders
from trackmerge.publish.ordered.waiting import Entry

_MAX_HELD = _MAX_LOOSE = 1_000
_LONGEST_HOLD = 120.0
_MAX_KNOWN_KEYS = 100_000


class Part(msgspec.Struct):
    """A row for the writer, which still lacks the values of these points."""

    row: SeriesRow
    points: list[Point]


class _OpenRow(msgspec.Struct):
    number: int
    time: float
    step: int  # The user's.
    timed_step: int | None = None  # The same, unless W&B's counter has chosen it.
    stamp: float | None = None  # A time that the user has given it.
    explicit: bool = False
    names: set[str] = set()  # Of the calls that are in their place here.
    carried: set[str] = set()  # Of the uncommitted calls that have been moved here.
    fitted: set[str] = set()  # Of the held calls.
    axes: dict[str, float] = {}  # The axes that some key in it depends on.


class History(msgspec.Struct):
    """The results collect in `parts`, which the caller empties after each record."""

    order: Order
    started: float
    count: int  # What W&B's counter would be without us.
    free: int  # The lowest number that no row has had.
    known: set[str]  # Keys that have points in their own place.
    shifted: bool  # Some row's number has not been its step.
    riders: Riders = msgspec.field(default_factory=Riders)
    row: _OpenRow | None = None
    position: int | None = None  # The latest step on a framework's axis.
    highest: int | None = None  # Of the steps that this attempt has given.
    loose: list[Entry] = []  # Uncommitted, with no step.
    held: list[Entry] = []
    passed_over: bool = False  # The last row had no room for some held call.
    gone_back: set[str] = set()  # The keys that have been held since the count last moved.
    axes: dict[str, str] = {}  # Of each key that has been out of its place.
    parts: list[Part] = []

    @classmethod
    def new(cls, order: Order, started: float) -> History:
        return cls(order, started, order.counter, order.first, set(order.known), order.next_step is not None)

    @property
    def number(self) -> int:
        """Of the row that is open, or would be opened now."""
        return self.row.number if self.row else max(self.count, self.free)

    @property
    def first_unwritten(self) -> int | None:
        """The serial of the earliest call that is kept back here."""
        return min((e.call.serial for e in (*self.loose, *self.held) if e.call.serial), default=None)

    def add(self, entry: Entry) -> None:
        call, step = entry.call, entry.call.step
        if call.kind == "other":
            self.parts.append(Part(SeriesRow(None, call.time, {}, turn=Turn(self.number), call=call), []))
            return
        if step is None and call.commit is False and len(self.loose) < _MAX_LOOSE:
            self.loose.append(entry)
            return
        if step is not None and not self._reach(entry, step):
            return
        # What was left uncommitted takes the step of the next `Tracker.log`. It also moves on with any other call, if
        # it would replace values that have moved in this way.
        loose = {name for each in self.loose for name in each.names}
        if call.kind != "tracker" and not (self.row and loose & self.row.carried):
            self._put_loose()
        moves = bool(self.loose) and (call.kind == "tracker" or step is not None)
        if step is not None and step > self.count:
            self._close()
            self._spill(below=step)
            self.count, self.gone_back = step, set()
        self._put_loose()
        self._put(entry)
        if moves and self.row:
            self.row.carried |= loose
        if call.commits:
            self._close()
            self.count, self.gone_back = self.count + 1, set()

    def add_correction(self, point: Point) -> None:
        """A row cannot be amended. Without a companion run, the new value stands beside the old under another name."""
        if self.order.has_companion:
            self.parts.append(Part(SeriesRow(point.step, point.time, {}), [point]))
        else:
            self.held.append(Entry(RunCall("tracker", point.time, point.step), [_aside(point)]))

    def add_to_summary(self, series: Series, value: float, time: float) -> None:
        self.parts.append(
            Part(SeriesRow(None, time, {series: value}, turn=Turn(self.number, to_summary=True)), [])
        )

    def tend(self, now: float) -> None:
        """Makes rows for held calls that can wait no longer. Once rows are shifted, waiting gains nothing."""
        if self.held:
            overdue = now - self.held[0].call.time > _LONGEST_HOLD
            if overdue and self.row:
                self._fit(self.row)
            if (overdue or self.free > self.count or len(self.held) >= _MAX_HELD) and self._is_crowded():
                self._close()
                self._spill()
            elif overdue and self.held and self.passed_over:  # Every row has its key.
                self._close()
                while self.held and now - self.held[0].call.time > _LONGEST_HOLD:
                    self._make_row()
        self.riders.shrink(min(now, self.row.time) if self.row else now)

    def complete(self) -> None:
        """Gives out all that it has. The open row stays open, as it would without us."""
        self._put_loose()
        if self.row:
            self._fit(self.row)
            self._furnish(self.row, last=True)
        while self.held:
            self._close()
            self._make_row()

    def _reach(self, entry: Entry, step: int) -> bool:
        """Notes the step that a call gives. If W&B would discard the call, it deals with that and says no."""
        goes_back, is_first = self.highest is not None and step < self.highest, self.highest is None
        self.highest = self.highest if goes_back else step
        # With `step=batch_idx` each epoch ends at the open row, where it would replace the first epoch's values.
        comes_round = step == self.count and bool(self.gone_back) and self.gone_back.issuperset(entry.names)
        if step >= self.count and not comes_round:
            return True
        is_replay = not goes_back and 0 <= step < self.order.first
        if is_replay and self.order.has_companion and self.order.next_step is None:
            self.known.update(entry.names)
            call = entry.call if entry.call.payload else None
            self.parts.append(Part(SeriesRow(step, entry.call.time, {}, call=call), entry.points))
        elif is_replay and is_first:
            self._close()
            self.count = step
            return True
        elif entry.names:
            self.held.append(entry)
            self.gone_back.update(entry.names)
        return False

    def _put_loose(self) -> None:
        loose, self.loose = self.loose, []
        for entry in loose:
            self._put(entry)

    def _put(self, entry: Entry) -> None:
        call, names = entry.call, entry.names
        if call.places and not names:  # Its points go with a later call.
            return
        row = self.row or self._open(self.count if self.position is None else self.position, call.time)
        row.time, row.stamp = call.time, call.stamp
        row.explicit |= call.step is not None
        axes: dict[str, float] = {}
        has_position = call.step is not None or call.places or self.order.axis
        if has_position and (position := call.position) is not None:
            row.timed_step = position
            if self.order.axis:
                row.step = self.position = position
                # A call of the user's own has the axis in its payload, and a framework may leave it out.
                if not call.payload and (call.at is not None or call.kind == "tracker"):
                    axes[self.order.axis] = position
        is_displaced = row.number != self.count and not self.order.axis
        bindings = self._bind(names, shared=True) if is_displaced else self._bound(names)
        row.axes.update(dict.fromkeys(bindings.values(), self.count))
        row.names.update(names)
        if len(self.known) < _MAX_KNOWN_KEYS:
            self.known.update(name for name in names if name not in bindings)
        self._emit(row, entry, {**axes, **row.axes}, bindings)

    def _open(self, step: int, time: float, number: int | None = None) -> _OpenRow:
        row = self.row = _OpenRow(self.number if number is None else number, time, step)
        self.shifted |= row.number > self.count
        if not self.order.axis:
            self._part(row).row.axes[keys.STEP_AXIS] = step
        return row

    def _close(self) -> None:
        if row := self.row:
            self._fit(row)
            self._furnish(row)
            last = self._part(row).row
            assert last.turn is not None
            last.turn.commit, self.row, self.free = True, None, row.number + 1

    def _furnish(self, row: _OpenRow, *, last: bool = False) -> None:
        """Adds what rides in the row. The last one takes the findings that came after it."""
        samples, part = self.riders.take_sampled(row.time), self._part(row)
        # A row of a framework's that lacks its axis would not show the times, so they wait for the next.
        if row.timed_step is not None or self.position is None:
            part.points += self.riders.take_stepped(row.timed_step, row.time)
        part.points += samples
        part.row.values.update(self.riders.take_health(row.timed_step, float("inf") if last else row.time))
        if samples:
            seconds = max(point.slot for point in samples) / 1000 - self.started
            part.row.axes[keys.SECONDS_AXIS] = max(seconds, 0.0)
        if self.shifted and not self.order.axis:
            part.row.axes[keys.NEXT_STEP] = max(self.count, self.highest or 0) + 1

    def _fit(self, row: _OpenRow) -> None:
        """Moves held calls into the row. Each key's values stay in their order."""
        blocked, left = set[str](), []
        for entry in self.held:
            names, step = set(entry.names), entry.call.step or 0
            # A key such as `epoch` may be in every row, and must not keep the others of its call out.
            taken = names & row.names
            wanted = {keys.ASIDE + name if name in taken else name for name in names}
            fits = taken != names and wanted.isdisjoint(blocked) and wanted.isdisjoint(row.fitted)
            if not fits or any(row.axes.get(self._axis_for(name), step) != step for name in wanted):
                blocked |= names
                left.append(entry)
                continue
            bindings = self._bind(sorted(wanted))
            row.fitted |= wanted
            row.axes.update(dict.fromkeys(bindings.values(), step))
            points = [_aside(point) if point.key.name in taken else point for point in entry.points]
            self._emit(row, Entry(entry.call, points), row.axes, bindings, sorted(taken))
        self.held, self.passed_over = left, bool(left)

    def _is_crowded(self) -> bool:
        """Whether some key has several values waiting."""
        return max(Counter(name for entry in self.held for name in entry.names).values(), default=0) > 1

    def _spill(self, below: int | None = None) -> None:
        """Makes rows until no key is crowded. Those `below` the next step take numbers that the user has skipped."""
        while (below is None or self.free < below) and self._is_crowded():
            self._make_row()

    def _make_row(self) -> None:
        first = self.held[0].call
        self._open(first.step or 0, first.time, self.free)
        self.shifted |= self.free >= max(self.count, self.highest or 0)
        self._close()

    def _axis_for(self, name: str, *, shared: bool = False) -> str:
        """A key with points in their own place needs the axis that their rows have."""
        return self.axes.get(name) or (
            keys.STEP_AXIS if shared or name in self.known else keys.own_axis(name)
        )

    def _bind(self, names: list[str], *, shared: bool = False) -> dict[str, str]:
        bindings = {name: self._axis_for(name, shared=shared) for name in names}
        self.axes.update(bindings)
        return bindings

    def _bound(self, names: list[str]) -> dict[str, str]:
        return {name: self.axes[name] for name in names if name in self.axes} if self.axes else {}

    def _emit(
        self,
        row: _OpenRow,
        entry: Entry,
        axes: dict[str, float],
        bindings: dict[str, str],
        aside: list[str] | None = None,
    ) -> None:
        part = self._part(row, entry.call if entry.call.payload else None)
        assert part.row.turn is not None
        part.points += entry.points
        part.row.axes.update(axes)
        part.row.turn.bindings.update(bindings)
        part.row.turn.aside += aside or []

    def _part(self, row: _OpenRow, call: RunCall | None = None) -> Part:
        """The last part, if it is of this row and can take more. A payload must be the first thing in its part."""
        last = self.parts[-1] if self.parts else None
        turn = last.row.turn if last and last.row.step is not None else None
        is_open = turn is not None and turn.number == row.number and not turn.commit
        if not (last and is_open) or (call and (last.row.call or last.points)):
            self.parts.append(last := Part(SeriesRow(row.step, row.time, {}, {}, Turn(row.number)), []))
        assert last.row.turn is not None
        last.row.step, last.row.time, last.row.turn.explicit = row.step, row.stamp or row.time, row.explicit
        last.row.call = call or last.row.call
        return last


def _aside(point: Point) -> Point:
    return msgspec.structs.replace(point, key=point.key._replace(name=keys.ASIDE + point.key.name))
