"""Turns measured waiting into the cells of `time/wait_ms`, as if the ranks had sent them."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby
from operator import attrgetter

import numpy as np

from trackmerge.diagnosis.waiting import Step
from trackmerge.merge.merger import Merger
from trackmerge.model import keys
from trackmerge.model.frames import Cells
from trackmerge.model.records import CELL, Points, Table

KEY = keys.phase_key("wait")
_MAX_PLACES = 4_096
_MAX_HELD = 256


class WaitCells:
    """A step's waiting is held until its phases are merged, since only they tell the user's step for it."""

    def __init__(self, merger: Merger, every_n_steps: int) -> None:
        self._merger, self._every = merger, every_n_steps
        self._places: dict[int, tuple[int, float]] = {}  # The step and time of each slot.
        self._held: dict[int, Table] = {}
        self._last = -1
        self._users = False  # The user times a block named `wait`, and the key is theirs.

    def observe(self, points: Points) -> None:
        timed = [number for number, key in enumerate(points.keys) if key.phase and key != KEY]
        for slot, step, time in points.table[np.isin(points.table["key"], timed)][
            ["slot", "step", "time"]
        ].tolist():
            self._places[slot] = step, time
        for slot in list(self._places)[:-_MAX_PLACES] if len(self._places) > 2 * _MAX_PLACES else ():
            del self._places[slot]

    def step_of(self, step: Step) -> int:
        """The user's number for it, as far as that is known."""
        place = self._places.get(step.slot // self._every)
        return (
            max(step.slot, step.number)
            if place is None
            else place[0] - (self._every - 1 - step.slot % self._every)
        )

    def hold(self, steps: list[Step]) -> None:
        self._users |= any("wait" in step.own for step in steps)
        if self._users:
            return
        summed = [
            (slot, [each.waiting for each in group]) for slot, group in groupby(steps, attrgetter("slot"))
        ]
        if len(summed) < len(steps):  # Some are micro-batches, and the first and last step may lack a few.
            summed = summed[1:-1]
        waits = defaultdict(list)
        for slot, parts in summed:
            if slot // self._every > self._last and np.isfinite(waiting := np.sum(parts, axis=0)).any():
                waits[slot // self._every].append(waiting)
        for slot, rows in waits.items():
            self._held[slot] = np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan)
        self._last = max(waits, default=self._last)
        for slot in list(self._held)[:-_MAX_HELD]:
            del self._held[slot]

    def release(self, received: float) -> bool:
        """Hands what can be placed to the merger, and says whether there was any."""
        if not (slots := [slot for slot in self._held if slot in self._places]):
            return False
        waits = np.array([self._held.pop(slot) for slot in slots])
        cells = np.zeros(len(slots), CELL)
        cells["slot"], cells["weight"] = slots, 1.0
        cells["step"], cells["time"] = zip(*map(self._places.__getitem__, slots), strict=True)
        numbers = np.array([self._merger.numbering.number(KEY)])
        for rank, values in enumerate(waits.T):
            cells["value"] = values
            if data := Cells.pack(cells[np.isfinite(values)]):
                self._merger.inbox.add((rank, numbers, data), received)
        return True
