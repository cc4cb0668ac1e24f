"""The hub's end of the rows file: one thread appends, and forwarders read behind it.

Blocks wait in a bounded queue in memory until they are written, at the positions that they will have in the file.
So a forwarder's position means the same before, during and after an outage of the disk.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trackmerge.journal import blocks, entries
from trackmerge.journal.blocks import Appender, Block, Damage
from trackmerge.journal.entries import Head
from trackmerge.journal.files import File
from trackmerge.model.notices import Once
from trackmerge.model.records import Page, Points

_DETAIL_SHARE = 0.75  # Of the size limit. The rest is kept for rows and merged points.
_MEMORY_BYTES = 64 * 2**20
_BLOCK_OVERHEAD = 400


class _Held(NamedTuple):
    """A block in memory, and what is lost with it."""

    block: Block
    values: int  # For the sinks.
    detail: int  # Values that exist only as its shares.
    logged: int  # The ranks' values that no earlier block has.

    @property
    def cost(self) -> int:
        return self.block.end - self.block.start + _BLOCK_OVERHEAD


class RowLog:
    """Positions only grow.

    `dropped` counts the values that neither the file nor a sink will have, and `missing` the ranks' values of whose
    points the file will have nothing.
    """

    def __init__(self, path: Path, limit: int, keep: int = 0, found: int = 0) -> None:
        self.dropped = self.missing = 0
        self.delivered = 0  # The position of the slowest sink, which the hub keeps up to date.
        self.serves_unwritten = False  # Sinks get rows that a hub which takes over would publish again.
        self._path, self._limit = path, limit
        self._detail = True
        self._file = Appender(path, keep, found)
        self.end = self._file.size
        self._last = math.inf  # No block past this position is meant for the file.
        self._memory: deque[_Held] = deque()
        self._memory_bytes = 0
        self._reader: File | None = None
        self._lock = threading.Lock()
        self._once = Once()

    @property
    def on_disk(self) -> bool:
        """Whether new rows are still meant for the file."""
        return self._last == math.inf

    @property
    def stored(self) -> int:
        return self._file.size

    def append(self, head: Head, points: Points, repeated: int = 0) -> None:
        """`repeated` of the shares were in earlier blocks, which these points correct."""
        encoded = entries.encode_head(head)
        tail = self._tail_that_fits(len(encoded), points)
        detail, logged = _detail(points), len(points.shares) - repeated
        if not self.on_disk:
            self.missing, logged = self.missing + logged, 0
        if not (self.on_disk and self._detail):
            self.dropped, detail = self.dropped + detail, 0
        block = Block(self.end, self.end + blocks.HEADER_SIZE + len(encoded) + len(tail), encoded, tail)
        with self._lock:
            self._memory.append(_Held(block, sum(len(row.values) for row in head.rows), detail, logged))
            self._memory_bytes += self._memory[-1].cost
            self.end = block.end
            while self._memory_bytes > _MEMORY_BYTES and len(self._memory) > 1:
                lost = self._release()
                self.dropped += lost.detail + (lost.values if lost.block.end > self.delivered else 0)
                self.missing += lost.logged

    def open(self) -> None:
        self._file.open()
        if self._reader is None:  # Opened early, it goes on working if someone removes the folder.
            with self._lock, contextlib.suppress(OSError):
                self._reader = self._reader or File(self._path)

    def flush(self) -> None:
        while self._memory and (block := self._memory[0].block).end <= self._last:
            self._file.skip_to(block.start)
            self._file.append(b"".join(blocks.parts(block.head, block.tail)))
            with self._lock:
                self._release()

    def read(self, position: int, *, rationed: bool = False) -> Page:
        """If the file cannot be read just now, the page ends early."""
        with self._lock:
            heads = ((block.end, entries.decode_head(block.head)) for block in self._blocks(position))
            # A reader that has passed the preamble is at the end of a file without rows.
            return entries.page(max(position, len(blocks.PREAMBLE)), heads, rationed=rationed)

    def count(self, position: int, most: int, *, rationed: bool) -> tuple[int, bool]:
        """How many values lie past `position`, and whether that is all of them. It stops once it has `most`."""
        count, reached = 0, max(position, len(blocks.PREAMBLE))
        with self._lock:
            for block in self._blocks(position):
                count, reached = count + entries.count_values(block.head, rationed=rationed), block.end
                if count >= most:
                    break
        return count, reached >= self.end

    def sync(self) -> None:
        self._file.sync()

    def leave_disk(self) -> None:
        """Nothing more is written, not even what waits."""
        self._last, self.serves_unwritten = self.stored, True

    def close(self) -> None:
        self._file.close()

    def _tail_that_fits(self, head_size: int, points: Points) -> bytes:
        while self.on_disk:
            tail = entries.encode_points(points, detail=self._detail)
            end = self.end + blocks.HEADER_SIZE + head_size + len(tail)
            if end <= self._limit * (_DETAIL_SHARE if self._detail else 1):
                return tail
            if self._detail:
                self._detail = False
                self._once.warn(
                    "the journal %s is near TRACKMERGE_MAX_JOURNAL_SIZE. From here on it keeps merged values and "
                    "extremes, but not each rank's. health/dropped_values counts what is left out.",
                    self._path.parent,
                )
            else:
                self._last = self.end
                self._once.warn(
                    "the journal %s has reached TRACKMERGE_MAX_JOURNAL_SIZE. Training continues and rows still reach "
                    "the tracker, but they would not survive a crash or a long outage. health/dropped_values counts "
                    "what is lost.",
                    self._path.parent,
                )
        return b""

    def _release(self) -> _Held:
        self._memory_bytes -= self._memory[0].cost
        return self._memory.popleft()

    def _blocks(self, position: int) -> Iterator[Block]:
        stored = self.stored
        if max(position, len(blocks.PREAMBLE)) < stored:
            try:
                self._reader = self._reader or File(self._path)
                for block in blocks.scan_file(self._reader, position, stored, tails=False):
                    position = block.end
                    yield block
                if position < stored:
                    raise Damage(position)
            except OSError as error:
                self._reader = None
                self._once.warn(
                    "%s cannot be read (%s). Its rows wait, and are sent once it can.",
                    self._path,
                    error.strerror,
                )
                return
            except Damage as damage:
                self._once.warn(
                    "%s is %s. The rows from there to byte %d cannot be sent, and their number is not known.",
                    self._path,
                    damage,
                    stored,
                )
                yield Block(position, stored, b"", b"")
        if self.serves_unwritten or not self.on_disk:
            yield from (held.block for held in self._memory if held.block.end > max(position, stored))


def _detail(points: Points) -> int:
    """How many values exist only as shares. A lone share is the merged value itself."""
    counts = points.table["count"]
    return int(counts[counts > 1].sum())
