"""Reads a run's own file, which alone has the definitions from before `wrap`, and the last row of an offline run.

That file is a series of 32 KiB blocks, written when full. Each holds chunks: a checksum, a length, a type that
says whether the chunk ends a record, and the payload.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trackmerge.backends.wandb import channel
from trackmerge.backends.wandb.definitions import Definitions

_BLOCK = 32 * 1024
_FILE_HEADER = 7
_CHUNK_HEADER = struct.Struct("<IHB")
_ENDS_RECORD = (1, 4)
_PATIENCE = 3.0


def read_definitions(way: channel.Channel, folder: str, definitions: Definitions) -> bool:
    """Adds those that the live run has had so far. Says whether it has seen them all."""
    if (path := way.file(folder)) is None:
        return False
    mark = os.urandom(8).hex()
    way.send_mark(mark)
    way.send_mark("-" * _BLOCK)  # Fills the block, which makes W&B write it.
    for call in map(channel.decode, _records(path, _PATIENCE)):
        if call == mark:
            return True
        if isinstance(call, channel.Define):
            definitions.define(call.name, call.definition, overwrite=call.overwrite)
    return False


def last_row(path: Path) -> dict[str, Any]:
    """The `_step` and `_timestamp` of the last row in the file of a run that has ended, if it has any."""
    last = channel.Log({})
    for call in map(channel.decode, _records(path, 0.0) if path.exists() else ()):
        last = call if isinstance(call, channel.Log) else last
    return last.values(("_step", "_timestamp"))


def _records(path: Path, patience: float) -> Iterator[bytes]:
    """It waits for more, until the file has not grown for so many seconds."""
    with path.open("rb") as file:
        payload, position = b"", _FILE_HEADER
        while True:
            if (room := _BLOCK - position % _BLOCK) < _CHUNK_HEADER.size:
                position += room
            if (header := _read(file, position, _CHUNK_HEADER.size, patience)) is None:
                return
            _, length, kind = _CHUNK_HEADER.unpack(header)
            if (chunk := _read(file, position + _CHUNK_HEADER.size, length, patience)) is None:
                return
            payload, position = payload + chunk, position + _CHUNK_HEADER.size + length
            if kind in _ENDS_RECORD:
                yield payload
                payload = b""


def _read(file: BinaryIO, position: int, size: int, patience: float) -> bytes | None:
    deadline = time.monotonic() + patience
    while True:
        file.seek(position)
        if len(data := file.read(size)) == size:
            return data
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.002)
