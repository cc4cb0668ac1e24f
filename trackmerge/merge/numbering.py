"""Gives keys numbers, so that a column can stand for them."""

from __future__ import annotations

import numpy as np

from trackmerge.model import columns
from trackmerge.model.records import ALONE, Key, Scope, Table

_TRAITS = np.dtype([("op", "u1"), ("scope", "u1"), ("sampled", "?"), ("alone", "?"), ("copy", "?")])


class Numbering:
    """`traits` has a record for each number. `alone` is for a user's key that only rank 0 logs."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.traits: Table = np.zeros(0, _TRAITS)
        self._numbers: dict[Key, int] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._numbers

    def __len__(self) -> int:
        return len(self.keys)

    def number(self, key: Key) -> int:
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self.keys)
            self.keys.append(key)
            self.traits = columns.grown(self.traits, number + 1)
            alone = key.subject == ALONE and key.scope == Scope.USER
            self.traits[number] = key.op, key.scope, key.sampled, alone, key.is_copy
        return number

    def numbers(self, keys: list[Key]) -> Table:
        return np.fromiter(map(self.number, keys), np.int64, len(keys))
