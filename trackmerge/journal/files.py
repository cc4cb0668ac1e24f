"""Every call that the journal makes to the file system. Each may raise `OSError`, and is safe to repeat."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


class File:
    """Reads and writes at given positions, so a write that failed midway is made good by repeating it."""

    _descriptor = -1

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY, 0o666)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, position: int, count: int) -> bytes:
        """Gives fewer bytes only at the end of the file."""
        data = os.pread(self._descriptor, count, position)
        while len(data) < count and (
            more := os.pread(self._descriptor, count - len(data), position + len(data))
        ):
            data += more
        return data

    def write(self, position: int, data: bytes | bytearray) -> None:
        written = os.pwrite(self._descriptor, data, position)
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], position + written)

    def resize(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def __del__(self) -> None:
        self.close()


def existing(path: Path) -> File | None:
    """None only if there is no such file. One that cannot be opened just now raises."""
    try:
        return File(path)
    except OSError as error:
        if _is_absent(error, path.parent):
            return None
        raise


def size(path: Path) -> int:
    if (file := existing(path)) is None:
        return 0
    with contextlib.closing(file):
        return file.size()


def read(path: Path) -> bytes:
    if (file := existing(path)) is None:
        return b""
    with contextlib.closing(file):
        return file.read(0, file.size())


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if _is_absent(error, folder):
            return []
        raise


def replace(path: Path, data: bytes, *, durable: bool = False) -> None:
    """A reader sees the old content or the new, never a part. With `durable`, that holds after a power cut too."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with contextlib.closing(File(draft, writable=True)) as file:
            file.write(0, data)
            file.resize(len(data))
            if durable:
                file.sync()
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            remove(draft)
        raise


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def make_folder(path: Path) -> None:
    os.makedirs(path, exist_ok=True)


def _is_absent(error: OSError, folder: Path) -> bool:
    # Below a folder that may not be entered, rank 0 cannot have made ours.
    forbidden = isinstance(error, PermissionError) and not os.path.lexists(folder)
    return forbidden or isinstance(error, FileNotFoundError | NotADirectoryError)
