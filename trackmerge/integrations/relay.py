"""Hands merged rows to a framework's own logger object, inside rank 0."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trackmerge.backends import custom
from trackmerge.backends.handle import Ending, RunHandle
from trackmerge.backends.writer import Writer, step_or_sample_number
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address
from trackmerge.model.records import SeriesRow

Write = Callable[[dict[str, float], int], object]


def split(metrics: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Single numbers, which merge, and the rest, which only the framework's own logger understands."""
    single, rest = {}, {}
    for key, value in metrics.items():
        if isinstance(key, str) and _is_number(value):
            single[key] = value.reshape(()) if getattr(value, "ndim", 0) > 1 else value
        elif value is not None:
            rest[key] = value
    return single, rest


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1 and value.dtype.kind in "biuf"
    if callable(getattr(value, "numel", None)):
        return bool(value.numel() == 1)
    return isinstance(value, numbers.Real | np.bool_)


def defining_class(thing: object, method: str) -> type | None:
    """The class whose `method` would run, or None if the object has one of its own."""
    if method in getattr(thing, "__dict__", ()):
        return None
    return next((kind for kind in type(thing).__mro__ if method in vars(kind)), None)


@contextlib.contextmanager
def try_lock(lock: threading.RLock, timeout: float) -> Iterator[bool]:
    """Holds the lock if it is free within `timeout`, and says so. A logger that hangs must not block training."""
    taken = lock.acquire(timeout=timeout)
    try:
        yield taken
    finally:
        if taken:
            lock.release()


class Relay(RunHandle):
    """Calls `write` for each row and `save` after each batch, holding `lock`.

    `beneath` is the tracker's run that the logger writes to, if that is known: the logger is a subclass of a stock
    one, or exposes a W&B run. That run gets the findings and the samples, which have no step, directly.
    """

    def __init__(
        self,
        owner: Any,
        write: Write,
        config: Config,
        lock: threading.RLock,
        *,
        save: Callable[[], object] = lambda: None,
        beneath: RunHandle | None = None,
    ) -> None:
        address = custom.address_of(owner, beneath.address.run if beneath else "")
        interval = config.sample_interval or 1.0
        self._beneath, self.follower = beneath, beneath.follower if beneath else None

        def locked_write(values: dict[str, float], step: int) -> None:
            with lock:
                write(values, step)

        if self.follower:
            direct: Writer | None = self.follower.writer_through(locked_write)
        else:
            direct = beneath.local_writer() if beneath else None
        self.has_exit_hook = beneath is not None and beneath.has_exit_hook
        address.volume = beneath.address.volume if beneath else None
        super().__init__(owner, address, _LoggerWriter(address, locked_write, save, lock, interval, direct))

    def takes(self, value: object) -> bool:
        return self._beneath is not None and self._beneath.takes(value)

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        if self._beneath:
            self._beneath.pass_through(key, value, step)

    def pass_later(self, key: str, value: Any, step: int | None, *, implied: int) -> Callable[[], None]:
        assert self._beneath is not None
        return self._beneath.pass_later(key, value, step, implied=implied)

    def release(self, ending: Ending) -> None:
        if self._beneath:
            self._beneath.release(ending)


class _LoggerWriter(Writer):
    """Rows with a step go to the logger, and samples to the run beneath it if `direct` writes to one.

    If that run counts its own steps, `direct` takes all rows, and calls the logger when it is their turn.
    """

    def __init__(
        self,
        address: Address,
        write: Write,
        save: Callable[[], object],
        lock: threading.RLock,
        interval: float,
        direct: Writer | None,
    ) -> None:
        super().__init__(address)
        self._write, self._save, self._lock, self._direct = write, save, lock, direct
        self._started, self._interval = time.time(), interval

    def write(self, rows: list[SeriesRow]) -> None:
        if self._direct and (own := list(filter(self._is_direct, rows))):
            self._direct.write(own)
        for row in itertools.filterfalse(self._is_direct, rows):
            self._write(keys.named(row).values, step_or_sample_number(row, self._started, self._interval))
        with self._lock:
            self._save()

    def announce(self, finding: Finding) -> None:
        if self._direct:
            self._direct.announce(finding)

    def _is_direct(self, row: SeriesRow) -> bool:
        return self._direct is not None and (row.step is None or self.address.order is not None)
