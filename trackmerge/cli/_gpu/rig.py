"""What a trial needs of a card, and of a tracker."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trackmerge.model.records import Row
from trackmerge.tracker.tracker import Tracker
from trackmerge.wrap import wrap

_CALIBRATION_CYCLES = 100_000_000


class Failed(Exception):
    """trackmerge did not do what the trial expects."""


class Skipped(Exception):
    """The trial cannot be made here."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


class Rig:
    """One card, which it can keep busy for a given time."""

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        self.device = torch.device("cuda", index)
        self.uuid = str(getattr(torch.cuda.get_device_properties(index), "uuid", ""))
        self._cycles_per_second = float(_CALIBRATION_CYCLES)
        for seconds in (1.0, 0.1, 0.1):  # The first rounds load the kernel, and wake the card.
            torch.cuda.synchronize()
            began = time.perf_counter()
            self.occupy(seconds)
            torch.cuda.synchronize()
            self._cycles_per_second *= seconds / (time.perf_counter() - began)

    def occupy(self, seconds: float) -> None:
        """Queues a kernel that runs for about this long. torch has no public one."""
        torch.cuda._sleep(int(seconds * self._cycles_per_second))


@contextlib.contextmanager
def forbidding_waits() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Busy(torch.nn.Module):
    """A model whose forward occupies the card for `seconds`."""

    def __init__(self, rig: Rig, seconds: float) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 4, device=rig.device)
        self._occupy = functools.partial(rig.occupy, seconds)

    def forward(self, inputs: torch.Tensor) -> Any:
        self._occupy()
        return self.linear(inputs)


class Received:
    """A sink that keeps what reaches it, by key. It stays empty on ranks other than 0."""

    def __init__(self) -> None:
        self._values: defaultdict[str, list[float]] = defaultdict(list)

    def __getitem__(self, key: str) -> list[float]:
        return list(self._values.get(key, ()))

    def write(self, rows: Sequence[Row], /) -> None:
        for row in rows:
            for key, value in row.values.items():
                self._values[key].append(value)


@contextlib.contextmanager
def tracking(**settings: Any) -> Iterator[tuple[Tracker, Received]]:
    """A tracker as a user makes it, with a real hub."""
    received = Received()
    with wrap(received, **{"flush_interval": "200ms", "sample_interval": "100ms", **settings}) as tracker:
        tracker.target  # noqa: B018  It starts the hub, which would otherwise happen in a trial's first log.
        yield tracker, received
