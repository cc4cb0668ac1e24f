"""A file of checksummed blocks. Each block has a head and a tail, which can be read apart.

The file begins with the 8 bytes `TRKMERGE` and the format as a uint32. All numbers are little-endian. A block is:

    4, 4   the lengths of the head and of the tail
    4, 4   their CRC-32s
    4      the CRC-32 of those 16 bytes
    any    the head, and then the tail

Damage to a head or a tail costs that block. Damage to the 20 bytes before them costs the rest of the file.
"""

from __future__ import annotations

import contextlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trackmerge.journal import files
from trackmerge.journal.files import File

VERSION = 3
_MAGIC = b"TRKMERGE"
_PREAMBLES = [_MAGIC + struct.pack("<I", version) for version in range(1, VERSION + 1)]
PREAMBLE = _PREAMBLES[-1]
_FIELDS = struct.Struct("<IIII")  # Lengths of head and tail, then their CRC-32s.
HEADER_SIZE = _FIELDS.size + 4


class JournalError(Exception):
    """A journal cannot be opened. The message is one line for the user."""


class Damage(Exception):
    """The file is torn or altered at the byte `offset`."""

    def __init__(self, offset: int) -> None:
        super().__init__(f"damaged at byte {offset}")
        self.offset = offset


class Block(NamedTuple):
    """Where a block lies in its file, as its header says. Reading its head or tail checks that part."""

    file: File
    start: int
    head_size: int
    tail_size: int
    head_sum: int
    tail_sum: int

    @property
    def end(self) -> int:
        return self.start + HEADER_SIZE + self.head_size + self.tail_size

    def head(self) -> bytes:
        return self._read(self.start + HEADER_SIZE, self.head_size, self.head_sum)

    def tail(self) -> bytes:
        return self._read(self.end - self.tail_size, self.tail_size, self.tail_sum)

    def _read(self, offset: int, size: int, checksum: int) -> bytes:
        data = self.file.read(offset, size) if size else b""
        if zlib.crc32(data) != checksum:
            raise Damage(self.start)
        return data


def encode(head: bytes, tail: bytes = b"") -> bytes:
    fields = _FIELDS.pack(len(head), len(tail), zlib.crc32(head), zlib.crc32(tail))
    return b"".join([fields, zlib.crc32(fields).to_bytes(4, "little"), head, tail])


def scan(path: Path, start: int = 0) -> Iterator[Block]:
    """Yields the blocks from the byte `start` on, then raises Damage if the file does not end with a whole one.

    A block can be read until the scan ends. A file that does not exist has no blocks.
    """
    if (file := files.existing(path)) is None:
        return
    with contextlib.closing(file):
        size, preamble = file.size(), file.read(0, len(PREAMBLE))
        if preamble not in _PREAMBLES and size:
            if len(preamble) == len(PREAMBLE) and preamble.startswith(_MAGIC):
                raise JournalError(f"{path} has a newer format than this trackmerge reads. Upgrade it.")
            raise Damage(0)
        offset = max(start, len(PREAMBLE))
        while offset < size:
            header = file.read(offset, HEADER_SIZE)
            if len(header) < HEADER_SIZE or zlib.crc32(header[:-4]).to_bytes(4, "little") != header[-4:]:
                raise Damage(offset)
            block = Block(file, offset, *_FIELDS.unpack_from(header))
            if block.end > size:
                raise Damage(offset)
            yield block
            offset = block.end


class Appender:
    """Adds whole blocks or nothing. After an `OSError` the same call can be made again, on the file opened anew."""

    def __init__(self, path: Path, keep: int = 0, found: int = 0) -> None:
        """Of the `found` bytes that the file is known to have, it keeps the first `keep`."""
        self.size = max(keep, len(PREAMBLE))
        self._path = path
        self._file: File | None = None
        self._found: int | None = found
        self._begun = keep > len(PREAMBLE)

    def open(self) -> File:
        """Raises Damage if someone else has changed the file's length."""
        if self._file is None:
            file = File(self._path, writable=True)
            actual, kept = file.size(), self.size if self._begun else 0
            if actual < kept or (self._found is not None and actual > self._found):
                raise Damage(min(actual, kept))
            self._found = None
            file.resize(kept)
            if not self._begun:
                file.write(0, PREAMBLE)
            self._file, self._begun = file, True
        return self._file

    def append(self, data: bytes) -> None:
        file = self.open()
        try:
            file.write(self.size, data)
        except OSError:
            with contextlib.suppress(OSError):
                file.resize(self.size)
            self.close()
            raise
        self.size += len(data)

    def sync(self) -> None:
        self.open().sync()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
