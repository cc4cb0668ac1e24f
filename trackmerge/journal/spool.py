"""Copies of the frames for which a rank has had no answer, so that they outlive the rank while no hub runs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from trackmerge.journal import blocks, files
from trackmerge.journal.blocks import Appender, Damage
from trackmerge.model.frames import Frame


def spools(folder: Path) -> dict[int, Path]:
    """By rank."""
    matches = (re.fullmatch(r"spool-([0-9]+)", name) for name in files.names(folder))
    return {int(match[1]): folder / match[0] for match in matches if match}


def read(path: Path) -> Iterator[bytes]:
    """A rank may have been killed in the middle of a write, so a torn end is no news."""
    with contextlib.suppress(Damage):
        yield from (block.head() for block in blocks.scan(path))


class Spool:
    """One rank's file. On a node that does not see the journal's folder there is none, and nothing is raised."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.sequence = 0  # The last frame that is in the file, if there is one.
        self._path = folder / f"spool-{rank}"
        self._file: Appender | None = None

    @property
    def size(self) -> int:
        return self._file.size if self._file else 0

    def add(self, frame: Frame, data: bytes) -> bool:
        self._file = self._file or Appender(self._path)
        try:
            self._file.append(blocks.encode(data))
        except (OSError, Damage):
            return False
        self.sequence = frame.sequence
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()

    def remove(self) -> None:
        if self._file:
            self.close()
            with contextlib.suppress(OSError):
                files.remove(self._path)
                self._file, self.sequence = None, 0
