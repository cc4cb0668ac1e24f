"""Gives keys numbers, so that a column can stand for them."""

from __future__ import annotations

import math

import numpy as np

from trackmerge.model import columns
from trackmerge.model.frames import ALLOCATOR_STATS
from trackmerge.model.records import ALONE, Key, Scope, Table

#   alone     a user's key that only rank 0 logs
#   of_card   a sample that describes a whole card, and not one process on it
_TRAITS = np.dtype(
    [("op", "u1"), ("scope", "u1"), ("sampled", "?"), ("alone", "?"), ("copy", "?"), ("of_card", "?")]
)
_FORGOTTEN = Key("", Scope.HEALTH)  # Stands in `keys` at a number that is free.


class Numbering:
    """`keys` and `traits` are indexed by number. The number of a forgotten key is given to a later one."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.traits: Table = np.zeros(0, _TRAITS)
        self.version = 0  # It rises when keys are forgotten, which makes any copy of their numbers stale.
        self._numbers: dict[Key, int] = {}
        self._free: list[int] = []
        self._last_used: Table = np.zeros(0)

    def __contains__(self, key: Key) -> bool:
        return key in self._numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, key: Key) -> int:
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = self._allocate()
            self.keys[number] = key
            alone = key.subject == ALONE and key.scope == Scope.USER
            of_card = key.sampled and key.subject == "gpu" and key.name not in ALLOCATOR_STATS
            self.traits[number] = key.op, key.scope, key.sampled, alone, key.is_copy, of_card
            self._last_used[number] = -math.inf
        return number

    def numbers(self, keys: list[Key]) -> Table:
        return np.fromiter(map(self.number, keys), np.int64, len(keys))

    def use(self, numbers: Table, now: float) -> None:
        """Notes that values of these keys have come."""
        self._last_used[numbers] = now

    def by_last_use(self) -> tuple[Table, Table]:
        """The numbers of all keys, from the one that was used longest ago, and when each was used."""
        numbers = np.argsort(self._last_used[: len(self.keys)], kind="stable")[: len(self)]
        return numbers, self._last_used[numbers]

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._numbers[self.keys[number]]
            self.keys[number] = _FORGOTTEN
        self._free += numbers
        self._last_used[numbers] = math.inf  # So that free numbers sort last.
        self.version += 1

    def _allocate(self) -> int:
        if self._free:
            return self._free.pop()
        self.keys.append(_FORGOTTEN)
        self.traits = columns.grown(self.traits, len(self.keys))
        self._last_used = columns.grown(self._last_used, len(self.keys))
        return len(self.keys) - 1
