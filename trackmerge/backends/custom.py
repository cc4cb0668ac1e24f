"""A sink of the user's own: any object with `write(rows)`."""

from __future__ import annotations

import inspect
import io
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from trackmerge.backends.base import Backend
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.writer import Writer
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.model.records import Row, SeriesRow


@runtime_checkable
class Sink(Protocol):
    """Anything that takes merged rows.

    `write` runs on a background thread of rank 0, and is never called concurrently. If it raises, it is
    offered the same values again, perhaps in smaller batches.
    """

    def write(self, rows: Sequence[Row], /) -> None: ...


class CustomBackend(Backend):
    """Such an object lives in rank 0 alone, so its rows cannot be sent to it later."""

    kind = "object"
    written_by_hub = reopens = False

    def recognises(self, thing: object) -> bool:
        return isinstance(thing, Sink) and not isinstance(thing, type) and not _is_file(thing)

    def open(self, thing: Any, config: Config) -> RunHandle:
        address = address_of(thing)
        return RunHandle(thing, address, _SinkWriter(address, thing))


def _is_file(thing: Any) -> bool:
    """Its `write` takes text or bytes. A temporary file is a wrapper that borrows the method."""
    owner = getattr(inspect.unwrap(thing.write), "__self__", None)
    return isinstance(thing, io.IOBase) or isinstance(owner, io.IOBase) or hasattr(type(thing), "writelines")


def address_of(owner: object, run: str = "") -> Address:
    return Address(CustomBackend.kind, type(owner).__name__, run)


class _SinkWriter(Writer):
    """Each call gets rows of its own, which the sink may keep or change."""

    def __init__(self, address: Address, sink: Sink) -> None:
        super().__init__(address)
        self._sink = sink

    def write(self, rows: list[SeriesRow]) -> None:
        self._sink.write(list(map(keys.named, rows)))
