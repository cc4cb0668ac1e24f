"""Reads one NVIDIA card. A field that fails is left out, and one that can never work is not asked for again."""

from __future__ import annotations

import time
from collections.abc import Container, Iterable
from typing import Any

import pynvml

from trackmerge.model.notices import Once
from trackmerge.model.records import Key
from trackmerge.probes import Rates, Readings
from trackmerge.probes.nvidia import fields
from trackmerge.probes.nvidia.gpm import Activity

_PERMANENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,  # A MIG slice, or a field that is newer than the driver.
)
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # By NVML's value type.


class NvidiaReader:
    """A `CardReader` for a whole card or a MIG slice. A slice has a UUID and readings of its own."""

    def __init__(
        self, handle: Any, label: str, uuid: str, number: int | None, wanted: Container[str]
    ) -> None:
        self.label, self.uuid, self.number = label, uuid, number
        self.errors: dict[str, str] = {}
        self._handle, self._wanted, self.memory_gib = handle, wanted, fields.capacity(handle)
        self._calls = [call for call in fields.CALLS if any(key.name in wanted for key in call.keys)]
        self._counters = {key: counter for key, counter in fields.COUNTERS.items() if key.name in wanted}
        self._metrics = {key: number for key, number in fields.ACTIVITY.items() if key.name in wanted}
        self._activity: Activity | None = None
        self._rates = Rates()
        self._first_energy: float | None = None
        self._once = Once()

    def read(self) -> Readings:
        readings = {**self._read_calls(), **self._read_counters(), **self._read_activity()}
        if fields.ENERGY in readings:
            if self._first_energy is None:
                self._first_energy = readings[fields.ENERGY]
            readings[fields.ENERGY] -= self._first_energy
        return readings

    def close(self) -> None:
        if self._activity:
            self._activity.close()

    def _read_calls(self) -> Readings:
        readings: Readings = {}
        for call in list(self._calls):
            try:
                values = zip(call.keys, call.read(self._handle), strict=True)
                readings.update((key, float(value)) for key, value in values if key.name in self._wanted)
            except pynvml.NVMLError as error:
                if self._fail(call.keys, error):
                    self._calls.remove(call)
        return readings

    def _read_counters(self) -> Readings:
        if not self._counters:
            return {}
        try:
            results = pynvml.nvmlDeviceGetFieldValues(
                self._handle, [c.field for c in self._counters.values()]
            )
        except pynvml.NVMLError as error:
            if self._fail(self._counters, error):
                self._counters = {}
            return {}
        levels: Readings = {}
        growing: Readings = {}
        for (key, counter), result in zip(list(self._counters.items()), results, strict=True):
            # The call succeeds even when a field fails, whose value then reads 0.
            if not result.nvmlReturn:
                value = getattr(result.value, _MEMBERS[result.valueType]) * counter.scale
                (growing if counter.rate else levels)[key] = value
            elif self._fail([key], pynvml.NVMLError(result.nvmlReturn)):
                del self._counters[key]
        return {**levels, **self._rates.per_second(growing, time.monotonic())}

    def _read_activity(self) -> Readings:
        if not self._metrics:
            return {}
        try:
            self._activity = self._activity or Activity(self._handle, self._metrics)
            readings = self._activity.read()
        except pynvml.NVMLError as error:
            if self._fail(self._metrics.keys() - fields.COUNTERS.keys(), error):
                self._metrics = {}
            return {}
        for key in readings:
            self._counters.pop(key, None)
        return readings

    def _fail(self, keys: Iterable[Key], error: Any) -> bool:
        """Says whether the failure is permanent."""
        names = sorted(key.name for key in keys if key.name in self._wanted)
        self.errors.update(dict.fromkeys(names, str(error)))
        if names and error.value not in _PERMANENT:
            message = "NVML cannot read %s of %s (%s). Fields that fail are left out; the rest go on."
            self._once.warn(message, names[0], self.label, error)
        return error.value in _PERMANENT
