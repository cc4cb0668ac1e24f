"""NVIDIA cards, through NVML. None of these calls touches CUDA, so any thread may make them."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable
from typing import Any

import pynvml

from trackmerge.probes import GIB, Readings, stat
from trackmerge.records import Key

logger = logging.getLogger(__name__)

_FOR_GOOD = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def _memory_used(handle: Any) -> float:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return float(pynvml.nvmlDeviceGetMemoryInfo(handle).used / GIB)
    # Like nvidia-smi, leave out what the driver keeps for itself.
    return float((memory.total - memory.free - memory.reserved) / GIB)


FIELDS: dict[Key, Callable[[Any], float]] = {
    stat("gpu/utilization_percent"): lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    stat("gpu/memory_used_gib", adds_up=True): _memory_used,
    stat("gpu/power_watts", adds_up=True): lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    stat("gpu/temperature_celsius"): lambda handle: pynvml.nvmlDeviceGetTemperature(handle, 0),
}


class Card:
    def __init__(self, handle: Any) -> None:
        self.label = " ".join(
            _text(ask, handle) for ask in (pynvml.nvmlDeviceGetName, pynvml.nvmlDeviceGetUUID)
        )
        self.errors: dict[str, str] = {}
        self._handle = handle
        self._fields = dict(FIELDS)
        self._warned = False

    def read(self) -> Readings:
        readings = {}
        for key, field in list(self._fields.items()):
            try:
                readings[key] = float(field(self._handle))
            except pynvml.NVMLError as error:
                self._fail(key, error)
        return readings

    def _fail(self, key: Key, error: Any) -> None:
        self.errors[key.name] = str(error)
        if error.value in _FOR_GOOD:
            del self._fields[key]
        elif not self._warned:
            self._warned = True
            logger.warning(
                "trackmerge: NVML cannot read %s of %s (%s). Fields that fail are left out; the rest go on.",
                key.name,
                self.label,
                error,
            )


class Nvml:
    """Holds one reference to the library. Without a driver it has no cards, and says nothing."""

    def __init__(self) -> None:
        self._cards: dict[str, Card | None] = {}
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            self._open = False
        else:
            self._open = True
        self.visible = self._visible() if self._open else []

    def by_uuid(self, uuid: str) -> Card | None:
        """torch gives a UUID without its prefix."""
        if self._open and uuid not in self._cards:
            names = [uuid] if uuid.startswith(("GPU-", "MIG-")) else [f"GPU-{uuid}", f"MIG-{uuid}"]
            handles = (_handle(pynvml.nvmlDeviceGetHandleByUUID, name) for name in names)
            self._cards[uuid] = next((Card(handle) for handle in handles if handle is not None), None)
        return self._cards.get(uuid)

    def close(self) -> None:
        if self._open:
            self._open = False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _visible(self) -> list[str]:
        """The UUID of each CUDA device in turn, by CUDA's rules: the first invalid entry ends the list."""
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError:
            return []
        handles = [_handle(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        uuids = ["" if handle is None else _text(pynvml.nvmlDeviceGetUUID, handle) for handle in handles]
        if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return uuids
        visible: list[str] = []
        for entry in map(str.strip, variable.split(",")):
            if entry.startswith("MIG-"):
                return visible or [entry]
            if number := re.match(r"\+?\d+", entry):
                matches = uuids[int(number[0]) :][:1]
            else:
                matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
            if len(matches) != 1:
                break
            if matches[0] in visible:
                return []  # A repeated card makes CUDA see none.
            visible += matches
        return visible


def _handle(find: Callable[[Any], Any], name: object) -> Any:
    try:
        return find(name)
    except pynvml.NVMLError:
        return None


def _text(ask: Callable[[Any], str], handle: Any) -> str:
    try:
        return ask(handle)
    except pynvml.NVMLError:
        return ""
