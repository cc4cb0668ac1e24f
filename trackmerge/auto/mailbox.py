"""Passes the runs and logs of a process that is no rank to a rank that it starts, or that it becomes."""

from __future__ import annotations

import atexit
import contextlib
import os
import tempfile
from collections.abc import Iterator

import msgspec

from trackmerge.model.manifest import Address

_VARIABLE = "_TRACKMERGE_MAILBOX"
_MAX_BYTES = 32 * 2**20  # A program may log for days, and never start a rank.


class Letter(msgspec.Struct, omit_defaults=True):
    """A run that was opened, or the numbers of one log."""

    run: Address | None = None
    values: dict[str, float] = {}
    step: int | None = None


class Mailbox:
    """A private temporary file, whose path children find in their environment."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="trackmerge-mailbox-")
        os.close(descriptor)
        self._owner, self._size = os.getpid(), 0
        os.environ[_VARIABLE] = self.path
        atexit.register(self._remove)

    @property
    def is_own(self) -> bool:
        return self._owner == os.getpid()

    def post(self, letter: Letter) -> None:
        data = msgspec.msgpack.encode(letter)
        if self._size < _MAX_BYTES:
            with contextlib.suppress(OSError), open(self.path, "ab") as file:
                self._size += file.write(len(data).to_bytes(4, "little") + data)

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_own:
                os.unlink(self.path)


class Reader:
    """Gives each letter once."""

    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0

    def letters(self) -> Iterator[Letter]:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._position)
            while (
                len(head := file.read(4)) == 4
                and len(data := file.read(size := int.from_bytes(head, "little"))) == size
            ):
                self._position = file.tell()
                yield msgspec.msgpack.decode(data, type=Letter)


def inherited() -> str:
    return os.environ.get(_VARIABLE, "")
