"""Finds the cards that this rank really uses, and reads them."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable

from trackmerge.probes import Readings, cuda
from trackmerge.probes.amd import Amd
from trackmerge.probes.nvidia.nvml import Nvml
from trackmerge.probes.vendor import CardReader, Vendor, matching

logger = logging.getLogger(__name__)

# By the attribute of `torch.version` that is set in a build for their cards.
VENDORS: dict[str, Callable[[tuple[str, ...]], Vendor]] = {"cuda": Nvml, "hip": Amd}
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


class GpuProbe:
    """Any thread may use it, since it calls neither CUDA nor torch's allocator."""

    def __init__(self, devices: cuda.Devices, rank: int, extra_stats: tuple[str, ...] = ()) -> None:
        self._devices, self._extra_stats = devices, extra_stats
        self.parts: dict[int, CardReader] = {}  # The card behind each part of the latest readings.
        self._build = _build()
        self._vendor = vendor = _open_vendor(self._build, extra_stats)
        self._local_rank = local_rank(rank)
        names = vendor.default | vendor.extra
        if rank == 0 and (globs := [glob for glob in extra_stats if not matching(names, [glob])]):
            logger.warning(
                "trackmerge: %s in TRACKMERGE_EXTRA_STATS matches no GPU field. The extra ones are: %s.",
                ", ".join(map(repr, globs)),
                ", ".join(sorted(vendor.extra)),
            )

    def read(self) -> dict[int, Readings]:
        """Readings by part: 0 for a rank with one device, else 1 + the device's index."""
        if not self._build and (build := _build()):  # The tracker was made before torch was imported.
            self._vendor.close()
            self._build, self._vendor = build, _open_vendor(build, self._extra_stats)
        indices = self._indices()
        parts, cards = {}, {}
        for index in indices:
            part, card = index + 1 if len(indices) > 1 else 0, self._card(index)
            parts[part] = {**(card.read() if card else {}), **self._devices.memory.get(index, {})}
            if card:
                cards[part] = card
        self.parts = cards
        return parts

    def cards(self) -> list[CardReader]:
        return [card for index in self._indices() if (card := self._card(index))]

    def close(self) -> None:
        self._vendor.close()

    def _indices(self) -> list[int]:
        held, current = self._devices.held, self._devices.current
        # What a rank creates or loads without naming a device lands on device 0, which is the first rank's.
        moved_on = self._local_rank > 0 and bool(current)
        working = [index for index in sorted(held) if held[index] >= cuda.WORKING_BYTES]
        if working := [index for index in working if index or not moved_on]:
            return working
        # Device 0 is also the current one of a rank that has chosen none.
        if held and not current:
            return [max(held, key=lambda index: (index == self._local_rank, held[index], index))]
        if current is not None:
            return [current]
        if (count := self._vendor.count) == 1:
            return [0]
        return [self._local_rank] if self._local_rank < count else []

    def _card(self, index: int) -> CardReader | None:
        uuids = self._devices.uuids
        return self._vendor.card(index, uuids[index] if index < len(uuids) else "")


def local_rank(rank: int) -> int:
    """mp.spawn sets no variable, but there the ranks of one node count from 0."""
    numbers = (os.environ.get(name, "").strip() for name in _LOCAL_RANK)
    return next((int(number) for number in numbers if number.isdecimal()), rank)


def _build() -> str | None:
    """Whose cards this torch is built for. None for a CPU build, and before torch is imported."""
    version = sys.modules.get("torch.version")
    return next((name for name in VENDORS if getattr(version, name, None)), None)


def _open_vendor(build: str | None, extra_stats: tuple[str, ...]) -> Vendor:
    """The build decides, since an AMD processor's own graphics may stand beside NVIDIA's cards."""
    if build:
        return VENDORS[build](extra_stats)
    opened = (make(extra_stats) for make in VENDORS.values())
    return next((vendor for vendor in opened if vendor.has_driver), None) or Nvml(extra_stats)
