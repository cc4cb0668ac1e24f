"""Finished cells that wait for the hub, within a limit. Detail is dropped before the user's own values.

A waiting cell holds a number in place of its key. A frame lists only the keys that its own cells use, so a rank can
use any number of keys in the course of a run, as long as it lets the outbox `forget` the old ones.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.frames import Cells
from trackmerge.model.notices import Once
from trackmerge.model.records import CELL, MAX_KEYS_PER_RANK, Key, Scope, Table

# As CELL, but `key` is the outbox's number for the key: even for the user's keys, and odd for ours.
QUEUED = np.dtype([(name, "<u4" if name == "key" else CELL[name]) for name in CELL.names or ()])
# The fields of `QUEUED`, in order. It stays a bare tuple, which is what numpy packs fastest.
Cell = tuple[Any, ...]

_CELLS_PER_FRAME = 20_000
_MAX_FRAME_CHARACTERS = 4_500_000  # Of a frame's keys together, so that it fits the hub's limit.
_CELLS_PER_SHORT_FRAME = 4_000  # So many fit into a frame, even if each has a long key of its own.
_KEY_BYTES, _TABLE_ENTRY_BYTES = 200, 40  # What a key takes in memory, apart from its characters.


class Taken(NamedTuple):
    """A frame's keys and cells, with times on the hub's clock."""

    keys: bytes
    finished: Cells
    open: Cells
    own: Table  # The user's finished cells, as they were in the outbox.


@dataclass(slots=True)
class _Chunk:
    """Cells that were packed together, and the table of keys that was in use then."""

    cells: Table
    keys: dict[int, Key]
    overhead: int = 0  # The memory of forgotten keys that goes with this chunk, counted in cells.


class Outbox:
    """Only the sender's thread uses it. `size` counts the cells that are packed, and `dropped` all that were lost."""

    def __init__(self, rank: int, limit: int) -> None:
        self.cells: list[Cell] = []
        self.dropped = self.size = 0
        self._rank, self._limit = rank, limit
        self._chunks: deque[_Chunk] = deque()
        self._overhead = 0  # Of all chunks.
        self._numbers: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._serial = 0
        self._once = Once()
        self._last_list = (b"", msgspec.msgpack.encode([]))  # The last frame's key numbers, and their keys.

    def number(self, key: Key) -> int:
        while key not in self._numbers:
            self._serial = (self._serial + 2) % 2**32
            if (number := self._serial + (key.scope != Scope.USER)) not in self._keys:
                self._numbers[key], self._keys[number] = number, key
        return self._numbers[key]

    def forget(self, keys: list[Key]) -> None:
        """Frees these keys. Their waiting cells are still sent, since each chunk keeps its table of keys."""
        self.pack()
        # One old table is always allowed for. Further ones pile up only while the hub takes nothing.
        if self._chunks and self._chunks[0].keys is not self._keys and self._chunks[-1].keys is self._keys:
            size = sum(_KEY_BYTES + len(key.name) for key in keys) + _TABLE_ENTRY_BYTES * len(self._keys)
            self._chunks[-1].overhead = size // QUEUED.itemsize
            self._overhead += self._chunks[-1].overhead
        for key in keys:
            del self._numbers[key]
        self._keys = {number: key for key, number in self._numbers.items()}

    def pack(self) -> None:
        """Moves `cells` into compact storage."""
        if not self.cells:
            return
        cells = np.array(self.cells, QUEUED)
        self.cells.clear()
        used = self.size + self._overhead
        if used + len(cells) > self._limit / 2:
            own, room = _own(cells), max(self._limit - used, 0)
            lost = own[room:] if len(own) > room else columns.where(cells, cells["key"] % 2 == 1)
            if len(lost):
                reason = "its buffer is full (TRACKMERGE_MAX_BUFFERED_VALUES)"
                self.drop(len(cells) - len(own[:room]), reason, self._keys[int(lost["key"][0])].name)
            cells = own[:room]
        if len(cells):
            self._chunks.append(_Chunk(cells, self._keys))
            self.size += len(cells)

    def drop(self, count: int, reason: str, name: str) -> None:
        """Counts lost values. `name` is the key of one of them."""
        self.dropped += count
        if count:
            message = "rank %d is dropping values, because %s. One of them is %r. health/dropped_values counts them."
            self._once.warn(message, self._rank, reason, name, topic=reason)

    def clear(self) -> None:
        self._chunks.clear()
        self.size = self._overhead = 0

    def own(self) -> Table:
        """The waiting cells that the user logged."""
        return _own(columns.concatenate([np.empty(0, QUEUED), *(chunk.cells for chunk in self._chunks)]))

    def take(self, still_open: list[Cell], offset: float) -> Taken:
        """The oldest finished cells, and the open ones. If a frame cannot list the keys of both, the open ones wait."""
        self.pack()
        finished, table = self._pop()
        cells = columns.concatenate([finished, np.array(still_open, QUEUED)])
        used, indices = np.unique(cells["key"], return_inverse=True)
        if used.tobytes() != self._last_list[0]:
            keys = [table.get(number) or self._keys[number] for number in used.tolist()]
            if len(finished) and not _fit_in_frame(keys):
                cells = finished = self._put_back_end(finished, table)
                used, indices = np.unique(cells["key"], return_inverse=True)
                keys = [table[number] for number in used.tolist()]
            self._last_list = used.tobytes(), msgspec.msgpack.encode(keys)
        own, count = _own(finished), len(finished)
        cells["key"] = indices
        cells["time"] += offset
        return Taken(self._last_list[1], Cells.pack(cells[:count]), Cells.pack(cells[count:]), own)

    def _pop(self) -> tuple[Table, dict[int, Key]]:
        """About one frame's cells, all from chunks with the same table of keys."""
        table = self._chunks[0].keys if self._chunks else self._keys
        parts, count = [np.empty(0, QUEUED)], 0
        while self._chunks and count < _CELLS_PER_FRAME and self._chunks[0].keys is table:
            chunk = self._chunks.popleft()
            parts.append(chunk.cells)
            count += len(chunk.cells)
            self._overhead -= chunk.overhead
        self.size -= count
        return columns.concatenate(parts), table

    def _put_back_end(self, cells: Table, table: dict[int, Key]) -> Table:
        """Returns as many cells as are sure to fit into a frame. The rest go first in the next."""
        if len(rest := cells[_CELLS_PER_SHORT_FRAME:]):
            self._chunks.appendleft(_Chunk(rest, table))
            self.size += len(rest)
        return cells[:_CELLS_PER_SHORT_FRAME]


def _own(cells: Table) -> Table:
    return columns.where(cells, cells["key"] % 2 == 0)


def _fit_in_frame(keys: list[Key]) -> bool:
    return len(keys) <= MAX_KEYS_PER_RANK and sum(len(key.name) for key in keys) <= _MAX_FRAME_CHARACTERS
