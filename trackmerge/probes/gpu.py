"""Finds the cards that this rank really uses, and reads them."""

from __future__ import annotations

import contextlib
import os

from trackmerge.probes import Readings, cuda
from trackmerge.probes.nvml import Card, Nvml

_SURVEY_EVERY = 10  # Readings between looks at the allocator of every device.
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


class GpuProbe:
    def __init__(self, devices: cuda.Devices, rank: int) -> None:
        self._devices = devices
        self._nvml = Nvml()
        numbers = [os.environ.get(name, "") for name in _LOCAL_RANK]
        # mp.spawn sets no variable, but there the ranks of one node count from 0.
        self._local_rank = next((int(number) for number in numbers if number.isdecimal()), rank)
        self._in_use: list[int] = []
        self._readings = 0

    def read(self) -> dict[int, Readings]:
        """Readings by part: 0 for a rank with one device, else 1 + the device's index."""
        indices = self._indices()
        parts = {}
        for index in indices:
            card = self._card(index)
            readings = parts[index + 1 if len(indices) > 1 else 0] = card.read() if card else {}
            readings.update(_allocator(index))
        return parts

    def cards(self) -> list[Card]:
        return [card for index in self._indices() if (card := self._card(index))]

    def close(self) -> None:
        self._nvml.close()

    def _indices(self) -> list[int]:
        count = len(self._devices.uuids or self._nvml.visible)
        if cuda.started():
            if not self._in_use or self._readings % _SURVEY_EVERY == 0:
                self._in_use = [index for index in range(count) if _allocator(index).get(cuda.RESERVED)]
            self._readings += 1
        if self._in_use:
            return self._in_use
        if self._devices.current is not None:
            return [self._devices.current]
        if count == 1:
            return [0]
        return [self._local_rank] if self._local_rank < count else []

    def _card(self, index: int) -> Card | None:
        # torch's UUID is certain. The variable's order can differ from CUDA's on a node of unlike cards.
        for uuids in (self._devices.uuids, self._nvml.visible):
            if index < len(uuids) and uuids[index] and (card := self._nvml.by_uuid(uuids[index])):
                return card
        return None


def _allocator(index: int) -> Readings:
    with contextlib.suppress(RuntimeError):
        return cuda.allocator(index) if cuda.started() else {}
    return {}
