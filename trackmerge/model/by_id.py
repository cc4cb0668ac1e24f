"""A dict for hooks to look objects up in. A lookup in `weakref`'s own runs Python code, which a step would pay for."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

T = TypeVar("T")


class ById(dict[int, T]):
    """Its keys are the `id`s of objects, which it does not keep alive. An entry goes with its object."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Any]] = {}

    def put(self, owner: object, value: T) -> T:
        number = id(owner)
        self._references[number] = weakref.ref(owner, lambda _: self._forget(number))
        self[number] = value
        return value

    def objects(self) -> list[Any]:
        found = (reference() for number, reference in tuple(self._references.items()) if number in self)
        return [owner for owner in found if owner is not None]

    def _forget(self, number: int) -> None:
        self.pop(number, None)
        self._references.pop(number, None)
