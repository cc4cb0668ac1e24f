"""Hands merged rows to a framework's own logger object, inside rank 0."""

from __future__ import annotations

import contextlib
import numbers
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trackmerge.records import Address, Config, Finding, Outcome, Row
from trackmerge.tracker import (
    Destination,
    MlflowDestination,
    Target,
    WandbDestination,
    WandbTarget,
    step_or_sample_number,
)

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


def wandb_beneath(owner: object, attribute: str) -> Target | None:
    """The W&B run that a user's own logger shows there.

    Such a logger passes `step` to W&B, which discards every call behind the highest step so far.
    """
    try:
        run = getattr(owner, attribute)
    except Exception:
        return None  # The frameworks never ask for it, so it need not work.
    kind = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", ())
    return WandbTarget(run, time.time()) if isinstance(run, kind) and not run.disabled else None


@contextlib.contextmanager
def turn(lock: threading.RLock, patience: float) -> Iterator[bool]:
    """Says whether the lock was free in time. A logger that hangs must not take the training thread along."""
    taken = lock.acquire(timeout=patience)
    try:
        yield taken
    finally:
        if taken:
            lock.release()


class Relay(Target):
    """Calls `write` for each row and `save` after each batch, holding `lock`.

    `beneath` is the run under a subclass of a stock logger, or under one that shows a W&B run. It takes the
    samples, which have no place on the step axis, and the findings.
    """

    def __init__(
        self,
        owner: Any,
        write: Write,
        config: Config,
        lock: threading.RLock,
        *,
        save: Callable[[], object] = lambda: None,
        beneath: Target | None = None,
    ) -> None:
        address = Address("object", type(owner).__name__, beneath.address.run if beneath else "")
        interval = config.sample_interval or 1.0
        aside = _destination_of(beneath, interval) if beneath else None
        super().__init__(owner, address, _Calls(address, write, save, lock, interval, aside))
        self._beneath = beneath

    def watch(self, on_finish: Callable[[Outcome], None]) -> None:
        if self._beneath:
            self._beneath.watch(on_finish)

    def takes(self, value: object) -> bool:
        return self._beneath is not None and self._beneath.takes(value)

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        if self._beneath:
            self._beneath.pass_through(key, value, step)

    def release(self, outcome: Outcome, *, reachable: bool, at_exit: bool) -> None:
        if self._beneath:
            self._beneath.release(outcome, reachable=reachable, at_exit=at_exit)


def _destination_of(target: Target, interval: float) -> Destination | None:
    if target.address.kind == "wandb":
        return WandbDestination(target.address, time.time(), run=target.wrapped)
    if target.address.kind == "mlflow":
        return MlflowDestination(target.address, interval)
    return target.destination


class _Calls(Destination):
    def __init__(
        self,
        address: Address,
        write: Write,
        save: Callable[[], object],
        lock: threading.RLock,
        interval: float,
        aside: Destination | None,
    ) -> None:
        super().__init__(address)
        self._write, self._save, self._lock, self._aside = write, save, lock, aside
        self._started, self._interval = time.time(), interval

    def write(self, rows: list[Row]) -> None:
        if self._aside and (samples := [row for row in rows if row.step is None]):
            self._aside.write(samples)
        for row in rows:
            if row.step is not None or not self._aside:
                with self._lock:
                    self._write(dict(row.values), step_or_sample_number(row, self._started, self._interval))
        with self._lock:
            self._save()

    def announce(self, finding: Finding) -> None:
        if self._aside:
            self._aside.announce(finding)
