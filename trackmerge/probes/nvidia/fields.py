"""What can be read from an NVIDIA card, in trackmerge's units.

`nvmlDeviceGetPcieThroughput` is left out on purpose: it measures for 20 ms in every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from trackmerge.model.records import Key
from trackmerge.probes import GIB, MIB, stat

ENERGY = stat("gpu/energy_joules", adds_up=True)
_ALL_LINKS = 0xFFFFFFFF


class Call(NamedTuple):
    """One NVML call, which gives a value for each key."""

    keys: tuple[Key, ...]
    read: Callable[[Any], tuple[float, ...]]


class Counter(NamedTuple):
    """A field of `nvmlDeviceGetFieldValues`. Older bindings have no names for some of the numbers."""

    field: int | tuple[int, int]
    scale: float = 1.0
    rate: bool = False


def _memory_used(handle: Any) -> tuple[float]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return (pynvml.nvmlDeviceGetMemoryInfo(handle).used / GIB,)
    # Like nvidia-smi, leave out what the driver keeps for itself.
    return ((memory.total - memory.free - memory.reserved) / GIB,)


def capacity(handle: Any) -> float:
    try:
        return _memory_used(handle)[0] + int(pynvml.nvmlDeviceGetMemoryInfo(handle).free) / GIB
    except pynvml.NVMLError:
        return 0.0


def _renamed(new: str, old: str, *arguments: Any) -> Any:
    """Either the bindings or the driver may be too old for the new name."""
    try:
        return getattr(pynvml, new)(*arguments)
    except (AttributeError, pynvml.NVMLError_FunctionNotFound):
        return getattr(pynvml, old)(*arguments)


def _temperature(handle: Any) -> tuple[float]:
    return (_renamed("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature", handle, 0),)


def _throttling(handle: Any) -> tuple[float, ...]:
    bits = _renamed(
        "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons", handle
    )
    # Power cap or brake; software or hardware thermal slowdown; hardware slowdown. Being idle is no throttling.
    return (bool(bits & 0x84), bool(bits & 0x60), bool(bits & 0x08), bits)


def _utilization(handle: Any) -> tuple[float, ...]:
    rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    return (rates.gpu, rates.memory)


def _clock(kind: int) -> Callable[[Any], tuple[float]]:
    return lambda handle: (pynvml.nvmlDeviceGetClockInfo(handle, kind),)


def _milli(ask: Callable[[Any], int]) -> Callable[[Any], tuple[float]]:
    return lambda handle: (ask(handle) / 1000,)


def _link(name: str) -> Key:
    return stat(f"gpu/{name}_mib_per_second", adds_up=True)


_THROTTLED = ("throttled_power", "throttled_thermal", "throttled_hardware", "throttle_reasons")

CALLS = [
    Call((stat("gpu/utilization_percent"), stat("gpu/memory_utilization_percent")), _utilization),
    Call((stat("gpu/memory_used_gib", adds_up=True),), _memory_used),
    Call((stat("gpu/power_watts", adds_up=True),), _milli(pynvml.nvmlDeviceGetPowerUsage)),
    Call((stat("gpu/temperature_celsius"),), _temperature),
    Call((stat("gpu/sm_clock_mhz"),), _clock(pynvml.NVML_CLOCK_SM)),
    Call(tuple(stat(f"gpu/{name}") for name in _THROTTLED), _throttling),
    Call((stat("gpu/memory_clock_mhz"),), _clock(pynvml.NVML_CLOCK_MEM)),
    Call((stat("gpu/power_limit_watts", adds_up=True),), _milli(pynvml.nvmlDeviceGetEnforcedPowerLimit)),
    Call((ENERGY,), _milli(pynvml.nvmlDeviceGetTotalEnergyConsumption)),
]

COUNTERS = {
    stat("gpu/ecc_corrected_errors", adds_up=True): Counter(3),
    stat("gpu/ecc_uncorrected_errors", adds_up=True): Counter(4),
    _link("pcie_send"): Counter(197, 1 / MIB, rate=True),
    _link("pcie_receive"): Counter(198, 1 / MIB, rate=True),
    _link("nvlink_send"): Counter((138, _ALL_LINKS), 1024 / MIB, rate=True),
    _link("nvlink_receive"): Counter((139, _ALL_LINKS), 1024 / MIB, rate=True),
}

# GPM's metrics by number. Its link rates replace those of the counters, which can wrap between two readings.
ACTIVITY = {
    stat("gpu/sm_activity_percent"): 2,
    stat("gpu/sm_occupancy_percent"): 3,
    stat("gpu/tensor_activity_percent"): 5,
    stat("gpu/memory_bandwidth_percent"): 10,
    _link("pcie_send"): 20,
    _link("pcie_receive"): 21,
    _link("nvlink_receive"): 60,
    _link("nvlink_send"): 61,
}

DEFAULT = frozenset(
    f"gpu/{name}"
    for name in (
        *("utilization_percent", "memory_used_gib", "power_watts", "temperature_celsius", "sm_clock_mhz"),
        *("throttled_power", "throttled_thermal", "throttled_hardware"),
        *("sm_activity_percent", "tensor_activity_percent"),
    )
)
EXTRA = (
    frozenset(key.name for key in (*(k for call in CALLS for k in call.keys), *COUNTERS, *ACTIVITY)) - DEFAULT
)
