"""Frames as they arrived, kept until their points are in a record.

The log is a series of segments. Each begins with a checkpoint, from which a new hub can take over.
"""

from __future__ import annotations

import logging
import math
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from trackmerge.journal import blocks, files
from trackmerge.journal.blocks import Appender, Damage
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Receipt
from trackmerge.model.records import Key

logger = logging.getLogger(__name__)

_MEMORY_BYTES = 96 * 2**20


class Checkpoint(msgspec.Struct):
    """The hub's state when its records had reached `position`."""

    position: int = 0
    visits: list[tuple[Key, list[int]]] = []
    findings: list[Finding] = []
    dropped: int = 0
    history: int = 0  # The points from `position - history` on can still be corrected.
    version: int = 1
    receipts: list[Receipt] = []
    missing: int = 0
    points: int = 0  # The `points_before` of the record at `position`.
    late: int = 0  # The part of `dropped` that came after its point had left the history.


def segments(folder: Path) -> list[Path]:
    return [folder / name for name in files.names(folder) if re.fullmatch(r"frames-[0-9]+", name)]


def replay(paths: list[Path]) -> tuple[Checkpoint, Iterator[bytes]]:
    """The oldest checkpoint, and every frame after it."""
    first = next(_heads(paths[0]), None) if paths else None
    checkpoint = (
        msgspec.msgpack.decode(first, type=Checkpoint) if first else Checkpoint(version=blocks.VERSION)
    )
    if paths[1:] and not first:
        return replay(paths[1:])
    return checkpoint, (head for path in paths for index, head in enumerate(_heads(path)) if index)


def _heads(path: Path) -> Iterator[bytes]:
    try:
        yield from (block.head() for block in blocks.scan(path))
    except Damage as damage:
        logger.warning("trackmerge: %s is %s. Everything before that is read.", path, damage)


class _Segment:
    """One file of the log, and the blocks that are yet to be written to it."""

    def __init__(self, path: Path, position: int, ended: float = math.inf) -> None:
        self.path, self.position, self.ended = path, position, ended
        self.file = Appender(path)
        self.held: list[bytes] = []
        self.held_size = 0
        self.may_exist = ended < math.inf

    def release(self) -> None:
        self.held, self.held_size = [], 0


class FrameLog:
    """Blocks wait in memory until `flush` succeeds. Past a limit the oldest of them are given up."""

    def __init__(self, folder: Path, inherited: list[Path], position: int, now: float) -> None:
        """`position` is that of the oldest inherited checkpoint. Call `rotate` before the first `append`."""
        self._folder = folder
        self._segments = deque(_Segment(path, position, now) for path in inherited)
        self._number = int(inherited[-1].name.partition("-")[2]) if inherited else 0
        self._given_up: float | None = None  # Frames that came up to this time were given up.

    @property
    def size(self) -> int:
        return self._segments[-1].file.size + self._segments[-1].held_size

    @property
    def replayed_from(self) -> int:
        """A hub that took over now would need every record from this position on."""
        return self._segments[0].position

    @property
    def complete(self) -> bool:
        """Every frame is on disk, either itself or as points."""
        return self._given_up is None and not any(segment.held for segment in self._segments)

    def append(self, frame: bytes) -> None:
        segment = self._segments[-1]
        segment.held.append(blocks.encode(frame))
        segment.held_size += blocks.HEADER_SIZE + len(frame)

    def rotate(self, checkpoint: Checkpoint, now: float) -> None:
        if self._segments:
            self._segments[-1].ended = min(self._segments[-1].ended, now)
            self._segments[-1].file.close()
        while len(waiting := [each for each in self._segments if each.held]) > 1 and (
            sum(each.held_size for each in waiting) > _MEMORY_BYTES
        ):
            self._given_up = waiting[0].ended
            waiting[0].release()
        # One that never became a file has nothing to remove.
        self._segments = deque(each for each in self._segments if each.held or each.may_exist)
        self._number += 1
        self._segments.append(_Segment(self._folder / f"frames-{self._number:08d}", checkpoint.position))
        self.append(msgspec.msgpack.encode(msgspec.structs.replace(checkpoint, version=blocks.VERSION)))

    def flush(self) -> None:
        for segment in self._segments:
            if segment.held:
                segment.may_exist = True
                segment.file.append(b"".join(segment.held))
                segment.release()
                if segment is not self._segments[-1]:
                    segment.file.close()

    def trim(self, settled: float) -> None:
        """Removes the segments that ended before `settled`, oldest first. Their points must be in a record."""
        if self._given_up is not None and self._given_up < settled:
            self._given_up = None
        while self._segments and self._segments[0].ended < settled:
            files.remove(self._segments[0].path)
            self._segments.popleft()

    def close(self) -> None:
        for segment in self._segments:
            segment.file.close()
            segment.ended = -math.inf
