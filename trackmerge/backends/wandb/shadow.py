"""Works out what the user's calls would have done to a W&B run that nobody else writes to. It does no I/O.

W&B has one step counter and one pending row, and every row of ours would advance the one and commit the other.
So both are kept here instead. A row leaves complete, with the step that it would have had and the values of its
axes. Merged values count as calls too, although the hub writes them.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trackmerge.backends.wandb.definitions import CALL, Definition, Definitions, can_define
from trackmerge.backends.wandb.entries import Entry
from trackmerge.model import keys
from trackmerge.model.frames import AxisNote

_MAX_PLANS = 1_000


class Row(NamedTuple):
    """The user's entries, and the axes to add to them."""

    entries: list[Entry]
    axes: dict[str, float]


class Define(NamedTuple):
    """A definition that replaces whatever the run has for this key."""

    name: str
    definition: Definition


class _Plan(NamedTuple):
    """For the keys of one merged call: which are axes, by index, and which axes they need, with `sync`."""

    gives: list[tuple[int, str]]
    needs: dict[str, bool]


@dataclass
class _OpenRow:
    """The row that W&B would be filling."""

    serial: int
    step: int | None = None
    pinned: bool = False  # A call has given the row its step.
    axes: dict[str, float] = field(default_factory=dict)  # The values of axes that were logged in it.
    merged: list[str] = field(default_factory=list)  # A framework's keys in it.
    needs: dict[str, bool] = field(default_factory=dict)  # The axes of its merged values, each with `sync`.
    noted: dict[str, float] = field(default_factory=dict)  # What the hub has been told that those are.


class Shadow:
    """What is to be sent collects in `outbox`, in order. `axis` is the key on which merged rows carry their step."""

    def __init__(self, axis: str) -> None:
        self.axis = axis
        self.outbox: deque[Row | Define] = deque()
        self.definitions = Definitions()
        self.version = 0  # Of the definitions.
        self.counter = 0  # What `run.step` would be.
        self.floor = 0  # The same without `Tracker.log`. A call whose step is below it is late.
        self.latest: dict[str, float] = {}  # Of each axis.
        self.last_words: dict[str, Entry | None] = {}  # Summary values that a late row of ours may overwrite.
        self.correct: Callable[[AxisNote], None] = lambda note: None
        self._axes = {axis}
        self._sent: dict[str, Definition] = {}
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._merged: set[str] = set()
        self._written: set[str] = set()  # The last words that were writes to the summary.
        self._implied: dict[str, int] = {}
        self._pending: dict[object, Entry] = {}
        self._row = _OpenRow(0)

    def set_axis(self, axis: str) -> None:
        self.axis, self._axes = axis, {axis, *self.definitions.axes()}
        self._plans.clear()

    def define(self, name: str, definition: Definition, *, overwrite: bool) -> bool:
        """Says whether ours takes the place of the user's own definition."""
        self.definitions.define(name, definition, overwrite=overwrite)
        self.version += 1
        self.set_axis(self.axis)
        self._sent.pop(name, None)
        self._place(name)
        return name in self._sent

    def summarise(self, changes: Mapping[str, Entry | None]) -> None:
        self.last_words.update(changes)
        self._written.update(changes)
        for name, entry in changes.items():
            if entry and name in self.definitions.exact:
                self.definitions.overridden.add(name)
                self.version += 1
                if name in self._sent:
                    self._sent[name] = self._wanted(name)

    def summary_to_restore(self) -> dict[str, Entry | None]:
        """A maximum or the like does not depend on the order of the rows, and a write would replace it."""
        theirs = self.definitions.theirs
        return {
            name: word
            for name, word in self.last_words.items()
            if name in self._written or not theirs(name).summary
        }

    def define_again(self) -> None:
        """The hub may have defined a key just before it heard of it. And another process may log to the run next."""
        if self.definitions.exact or self.definitions.globs:
            for name in self._merged & self._sent.keys():
                self._sent[name] = self.definitions.wanted(name, sync=True)
                self.outbox.append(Define(name, self._sent[name]))
            self._plans.clear()

    def own_call(self, entries: list[Entry], step: int | None, commit: bool | None) -> None:
        """A `run.log`."""
        if step is not None and step < self.floor:
            self._send(entries, step, {})  # W&B would discard it. It is kept, and changes nothing else.
            return
        self._enter(step)
        for entry in entries:
            leaves = dict(entry.leaves())
            self._pending.pop(place := (entry.key, *leaves), None)
            self._pending[place] = entry
            self._take_axes(leaves.items())
        if self._row.needs and (note := self._note()).axes != self._row.noted:
            self._row.noted = note.axes
            self.correct(note)
        self._leave(step, commit)

    def framework_call(
        self, numbers: Mapping[str, Any], step: int | None, commit: bool | None, *, has_more: bool
    ) -> AxisNote | None:
        """Lightning gives its step as a value on its axis, and Accelerate as W&B's own `step`."""
        own_step = step if self.axis == keys.STEP_AXIS else None
        if own_step is not None and own_step < self.floor:
            return None  # W&B would discard it, but merged values may go backwards.
        self._enter(own_step)
        if step is not None and own_step is None:
            self._take_axes([(self.axis, step)])
            self.last_words[self.axis] = Entry(self.axis, step)
        # A call's keys stay together, even where they count their steps apart or another call has the same step.
        self._row.axes[CALL] = self._row.serial
        self._row.needs |= {CALL: False, self.axis: True}
        note = self._merge(tuple(numbers), list(numbers.values()), step)
        self._row.merged += numbers
        if not has_more:
            self._leave(own_step, commit)
        return note

    def tracker_call(
        self, names: tuple[str, ...], values: Sequence[Any], step: int | None
    ) -> AxisNote | None:
        """A `Tracker.log`. It keeps its own step, and gives that to whatever the user has left uncommitted."""
        place = self._implied.get(names[0], -1) + 1 if step is None and names else step
        place = self.counter if place is None else place
        if names:
            self._implied[names[0]] = place
        if place != self._row.step:
            self._end_row(carry=not self._row.pinned)
            self._row.step = place
        self._row.axes[self.axis] = place
        note = self._merge(names, values, place)
        if self._pending and not self._row.pinned:
            self._send_pending()
        if self.axis != keys.STEP_AXIS:
            self._end_row()  # The framework's calls alone move its axis and the counter.
        else:
            self.counter = max(self.counter, place + (step is None and bool(names)))
        return note

    def beside(self, entries: list[Entry], step: int | None) -> None:
        """Text, media or merged values that go through rank 0. They leave the counter and the pending row alone."""
        place = self.counter if step is None else step
        self._send(entries, place, {} if step is None else {self.axis: step})

    def recall(self, entries: list[Entry]) -> None:
        """A row from before `wrap`."""
        for name, value in (leaf for entry in entries for leaf in entry.leaves()):
            self.definitions.logged(name)
            self._take_axes([(name, value)])
        self._row = _OpenRow(self._row.serial + 1)

    def commit(self) -> None:
        self._end_row()

    def _end_row(self, *, carry: bool = False) -> None:
        for name in self._row.merged:
            if name != self.axis:
                self.last_words.pop(name, None)
        if self._pending and not carry:
            self._send_pending()
        self._row = _OpenRow(self._row.serial + 1)

    def _enter(self, step: int | None) -> None:
        waiting = self._row.step if self._pending or self._row.pinned else None
        place = step if step is not None else self.counter if waiting is None else waiting
        if place != self._row.step:
            self._end_row()
        self._row.step, self._row.pinned = place, self._row.pinned or step is not None
        self.floor, self.counter = max(self.floor, place), max(self.counter, place)

    def _leave(self, step: int | None, commit: bool | None) -> None:
        if commit or (commit is None and step is None):
            self.floor = (self._row.step or 0) + 1
            self.counter = max(self.counter, self.floor)
            self._end_row()

    def _take_axes(self, values: Iterable[tuple[str, Any]]) -> None:
        for name, value in values:
            # A value that is still on a device is in the merged row anyway.
            with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError):
                if name in self._axes and not isinstance(value, str):
                    self.latest[name] = self._row.axes[name] = value if type(value) is int else float(value)

    def _merge(self, names: tuple[str, ...], values: Sequence[Any], step: int | None) -> AxisNote | None:
        plan = self._plans.get(names) or self._plan(names)
        if plan.gives:
            self._take_axes((name, values[index]) for index, name in plan.gives)
        if self.last_words:
            for name in self.last_words.keys() & names:
                del self.last_words[name]
        self._row.needs.update(plan.needs)
        note = self._note()
        self._row.noted = note.axes
        usual = all(
            value == step for axis, value in self._row.noted.items() if axis in (self.axis, keys.STEP_AXIS)
        )
        return None if usual and self._row.needs.keys() <= {self.axis, keys.STEP_AXIS} else note

    def _note(self) -> AxisNote:
        return AxisNote(
            self._row.serial, self._values_of(self._row.needs, self._row.step or 0, self._row.axes)
        )

    def _values_of(
        self, needs: Mapping[str, bool], step: int, given: Mapping[str, float]
    ) -> dict[str, float]:
        found = {keys.STEP_AXIS: step, **given}
        for axis in [
            axis for axis, sync in needs.items() if sync and axis not in found and axis not in self.latest
        ]:
            # W&B fills in 0 until the axis is logged, even if it was before it became one.
            self.latest[axis], self.last_words[axis] = 0, Entry(axis, 0)
        return {
            axis: found[axis] if axis in found else self.latest[axis]
            for axis, sync in needs.items()
            if sync or axis in found
        }

    def _plan(self, names: tuple[str, ...]) -> _Plan:
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._merged.update(names)
        gives = [(index, name) for index, name in enumerate(names) if name in self._axes]
        needs = self._needs(names, names, late=True)
        return self._plans.setdefault(names, _Plan(gives, needs))

    def _needs(self, leaves: Iterable[str], charted: Iterable[str], *, late: bool = False) -> dict[str, bool]:
        """Notes that these keys are logged. Returns their axes, and for each whether W&B would fill it in.

        Keys that reach the run `late` would meet the globs of that time, so they are all defined now.
        """
        definitions, needs = self.definitions, dict[str, bool]()
        known = len(definitions.exact) + len(definitions.placed)
        for own in map(definitions.logged, leaves):
            if own.axis:
                needs[own.axis] = needs.get(own.axis, False) or own.sync
        for name in charted:
            if can_define(name) and name != self.axis:
                if not (has_axis := definitions.logged(name).axis):
                    needs[keys.STEP_AXIS] = False
                if late or not has_axis:
                    definitions.placed.add(name)
                self._place(name)
        self.version += known != len(definitions.exact) + len(definitions.placed)
        return needs

    def _place(self, name: str) -> None:
        if name in self.definitions.placed and can_define(name) and name != self.axis:
            wanted = self._wanted(name)
            if self._sent.get(name) != wanted:
                self._sent[name] = wanted
                self.outbox.append(Define(name, wanted))

    def _wanted(self, name: str) -> Definition:
        return self.definitions.wanted(name, sync=name not in self._merged)

    def _send_pending(self) -> None:
        entries, self._pending = list(self._pending.values()), {}
        for entry in entries:
            if entry.key in self._merged or entry.key in self._axes:
                self.last_words[entry.key] = entry
                self._written.discard(entry.key)
            elif self.last_words:
                for name in [name for name in self.last_words if name.partition(".")[0] == entry.key]:
                    del self.last_words[name]
        self._send(entries, self._row.step or 0, self._row.axes)

    def _send(self, entries: list[Entry], step: int, given: Mapping[str, float]) -> None:
        leaves = [name for entry in entries for name, _ in entry.leaves()]
        charted = [name for entry in entries for name, _ in entry.leaves(within_media=False)]
        needs = self._needs(leaves, charted)
        if self.axis == keys.STEP_AXIS or self.axis in given:
            needs.setdefault(self.axis, False)
        axes = self._values_of(needs, step, given)
        self.outbox.append(Row(entries, {axis: value for axis, value in axes.items() if axis not in leaves}))
