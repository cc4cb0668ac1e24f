"""Translates the list of keys in a frame into the job's numbers for them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trackmerge.merge.merger import Merger
from trackmerge.model.notices import Once
from trackmerge.model.records import MAX_KEYS_PER_JOB, Key, Op, Scope, Table
from trackmerge.wire import messages

_CACHE_BYTES = 16 * 2**20
# The merger forgets old keys long before this, so a job gets here only if so many keys wait to be merged at once.
_MAX_KEYS_IN_USE = 5 * MAX_KEYS_PER_JOB


class FrameKeys:
    """Most frames repeat an earlier frame's list, so the numbers are cached by the list's encoded bytes."""

    def __init__(self, merger: Merger) -> None:
        self.upgrade: Callable[[list[Key]], list[Key]] = list  # For the keys in frames of an older version.
        self._numbering = merger.numbering
        self._cache: dict[bytes, Table] = {}
        self._cache_bytes = 0
        self._version = self._numbering.version
        self._ops: dict[str, Op] = {}
        self._new_names: list[str] = []
        self._once, self._limit_once = Once(), Once()

    def resume(self) -> None:
        """Learns the keys that the merger has restored from an earlier hub."""
        for key in self._numbering.keys:
            if key in self._numbering:
                self._admit(key)

    def numbers(self, encoded: bytes) -> Table:
        """The numbers are valid until the merger next publishes, unless they have been added to it by then.

        Past the job's limit a key gets -1, and the merger counts its values as dropped.
        """
        if self._version != self._numbering.version:
            self._drop_forgotten()
        if (numbers := self._cache.get(encoded)) is not None:
            return numbers
        listed = self.upgrade(messages.decode_keys(encoded))
        numbers = np.array(
            [self._numbering.number(key) if self._admit(key) else -1 for key in listed], np.int64
        )
        self._cache_bytes += len(encoded) + 300
        if self._cache_bytes > _CACHE_BYTES:
            self._cache.clear()
            self._cache_bytes = 0
        self._cache[encoded] = numbers
        return numbers

    def take_new_names(self) -> list[str]:
        """The names of the user's keys that were first seen since the last call."""
        names, self._new_names = self._new_names, []
        return names

    def _drop_forgotten(self) -> None:
        self._version = self._numbering.version
        self._cache.clear()
        self._cache_bytes = 0
        names = {key.name for key in self._numbering.keys}
        self._ops = {name: op for name, op in self._ops.items() if name in names}
        self._new_names = [name for name in self._new_names if name in names]

    def _admit(self, key: Key) -> bool:
        known = key in self._numbering
        if len(self._numbering) >= _MAX_KEYS_IN_USE and not known:
            self._limit_once.warn(
                "the hub is dropping values of new keys, because over %s keys wait to be merged. One of them is %r. "
                "health/dropped_values counts them.",
                f"{_MAX_KEYS_IN_USE:,}",
                key.name,
            )
            return False
        if key.scope == Scope.USER:
            if not known:
                self._new_names.append(key.name)
            if key.op < Op.SAME and self._ops.setdefault(key.name, key.op) != key.op:
                self._once.warn(
                    "%r is logged with more than one `reduce`. Each kind is merged on its own, so a step can "
                    "have two points.",
                    key.name,
                    topic=("reduce", key.name),
                )
        return True
