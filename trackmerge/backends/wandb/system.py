"""The names under which samples go to W&B's System tab.

W&B groups its own names, such as `gpu.3.gpu`, into one chart for all cards, and `/l:` gives a line its label. Its own
monitor writes the same names with no label, so its lines and ours are never mixed up.
"""

from __future__ import annotations

from trackmerge.model import keys
from trackmerge.model.frames import ALLOCATOR_STATS
from trackmerge.model.records import Seat, Series, SeriesRow, Statistic

_GIB = 2**30
# W&B's name for each of our stats that means the same as one of its own, and the factor to its unit.
_OF_A_CARD = {
    "gpu/utilization_percent": ("gpu", 1),
    "gpu/memory_used_gib": ("memoryAllocatedBytes", _GIB),
    "gpu/memory_utilization_percent": ("memory", 1),
    "gpu/power_watts": ("powerWatts", 1),
    "gpu/power_limit_watts": ("enforcedPowerLimitWatts", 1),
    "gpu/temperature_celsius": ("temp", 1),
    "gpu/sm_clock_mhz": ("smClock", 1),
    "gpu/memory_clock_mhz": ("memoryClock", 1),
    "gpu/sm_activity_percent": ("smActive", 1),
    "gpu/sm_occupancy_percent": ("smOccupancy", 1),
    "gpu/tensor_activity_percent": ("pipeTensorActive", 1),
    "gpu/memory_bandwidth_percent": ("dramActive", 1),
    "gpu/ecc_corrected_errors": ("correctedMemoryErrors", 1),
    "gpu/ecc_uncorrected_errors": ("uncorrectedMemoryErrors", 1),
}
_OTHERS = {
    "process/memory_gib": ("proc.memory.rssMB", 2**10),
    "host/memory_percent": ("memory_percent", 1),
}


def named(row: SeriesRow, label_prefix: str) -> dict[str, float]:
    values = {}
    for series, value in row.values.items():
        name, label, factor = _line(series, (row.seats or {}).get(series.member))
        values[f"{name}/l:{label_prefix}{label}"] = value * factor
    return values


def _line(series: Series, seat: Seat | None) -> tuple[str, str, int]:
    """A card's own readings are labelled with its node. All others have the label of their rank or statistic."""
    key, is_member = series.key, series.statistic == Statistic.MEMBER
    if is_member and seat and key.subject == "gpu" and key.name not in ALLOCATOR_STATS:
        name, factor = _OF_A_CARD.get(key.name, (key.name.removeprefix("gpu/"), 1))
        return f"gpu.{seat.card}.{name}", f"node_{seat.node}", factor
    name, factor = _OTHERS.get(key.name, (key.name.replace("/", "."), 1))
    return name, keys.member_label(key, series.member) if is_member else series.statistic.name.lower(), factor
