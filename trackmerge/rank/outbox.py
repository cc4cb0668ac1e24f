"""Finished cells that wait for the hub, within a limit. Detail is dropped before the user's own values."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.frames import Cells
from trackmerge.model.notices import Once
from trackmerge.model.records import CELL, MAX_KEYS_PER_RANK, MAX_USER_KEYS_PER_RANK, Key, Scope, Table

# The fields of `CELL`, in order. It stays a bare tuple, which is what numpy packs fastest.
Cell = tuple[Any, ...]

_CELLS_PER_FRAME = 20_000
_MAX_KEY_CHARACTERS = 4_000_000  # Of all keys together, so that any frame fits the hub's limit.


class Taken(NamedTuple):
    """A frame's keys and cells, with times on the hub's clock. `own` has the user's finished cells as they were."""

    keys: bytes
    finished: Cells
    open: Cells
    own: Table


class Outbox:
    """Only the sender's thread uses it. `size` counts the cells that are packed, and `dropped` all that were lost."""

    def __init__(self, rank: int, limit: int) -> None:
        self.cells: list[Cell] = []
        self.dropped = self.size = 0
        self._rank, self._limit = rank, limit
        self._chunks: deque[Table] = deque()
        self._numbers: dict[Key, int] = {}
        self._keys: list[Key] = []
        self._is_detail = np.zeros(MAX_KEYS_PER_RANK, bool)
        self._characters = self._own_keys = 0
        self._once = Once()
        self._table = (b"", b"")

    def number(self, key: Key) -> int | None:
        """None for a key past the limit."""
        if key not in self._numbers:
            is_own = key.scope == Scope.USER
            full = len(self._keys) >= MAX_KEYS_PER_RANK or self._characters > _MAX_KEY_CHARACTERS
            if full or (is_own and self._own_keys >= MAX_USER_KEYS_PER_RANK):
                return None
            self._own_keys += is_own
            self._is_detail[len(self._keys)] = not is_own
            self._numbers[key] = len(self._keys)
            self._keys.append(key)
            self._characters += len(key.name)
        return self._numbers[key]

    def pack(self) -> None:
        """Moves `cells` into compact storage."""
        if not self.cells:
            return
        chunk, offered = np.array(self.cells, CELL), len(self.cells)
        self.cells.clear()
        if self.size + offered > self._limit / 2:
            chunk = self._own(chunk)[: self._limit - self.size]
            self.drop(offered - len(chunk), "its buffer is full (TRACKMERGE_MAX_BUFFERED_VALUES)")
        if len(chunk):
            self._chunks.append(chunk)
            self.size += len(chunk)

    def drop(self, count: int, reason: str) -> None:
        self.dropped += count
        if count:
            message = "rank %d is dropping values, because %s. health/dropped_values counts them."
            self._once.warn(message, self._rank, reason, topic=reason)

    def clear(self) -> None:
        self._chunks.clear()
        self.size = 0

    def own(self) -> Table:
        """The waiting cells that the user logged."""
        return self._own(columns.concatenate([np.empty(0, CELL), *self._chunks]))

    def take(self, still_open: list[Cell], offset: float) -> Taken:
        self.pack()
        chunks, size = [], 0
        while self._chunks and size < _CELLS_PER_FRAME:
            chunks.append(self._chunks.popleft().tobytes())
            size += len(chunks[-1]) // CELL.itemsize
        self.size -= size
        cells = np.frombuffer(bytearray().join([*chunks, np.array(still_open, CELL).tobytes()]), CELL)
        own = self._own(cells[:size])
        used, cells["key"] = np.unique(cells["key"], return_inverse=True)
        cells["time"] += offset
        if used.tobytes() != self._table[0] or not self._table[1]:
            self._table = used.tobytes(), msgspec.msgpack.encode([self._keys[n] for n in used.tolist()])
        return Taken(self._table[1], Cells.pack(cells[:size]), Cells.pack(cells[size:]), own)

    def _own(self, cells: Table) -> Table:
        return columns.where(cells, ~self._is_detail[cells["key"]])
