"""Finds NVIDIA cards through NVML. None of these calls touches CUDA, so any thread may make them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

import pynvml

from trackmerge.probes.nvidia import fields
from trackmerge.probes.nvidia.card import NvidiaReader
from trackmerge.probes.vendor import matching


class Nvml:
    """Holds one reference to the library. Without a driver it has no cards, and says nothing."""

    default, extra = fields.DEFAULT, fields.EXTRA

    def __init__(self, extra_stats: tuple[str, ...] = ()) -> None:
        self._wanted = self.default | matching(self.extra, extra_stats)
        self._cards: dict[str, NvidiaReader | None] = {}
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            self.has_driver = False
        else:
            self.has_driver = True
        self._installed = _installed() if self.has_driver else []
        self._visible = self._find_visible() if self._installed else []
        self.count = len(self._visible)

    def card(self, index: int, uuid: str) -> NvidiaReader | None:
        # torch's UUID is certain. The variable's order can differ from CUDA's on a node of unlike cards.
        uuids = [uuid, *self._visible[index : index + 1]]
        if uuids[-1].startswith("MIG-"):
            uuids.reverse()  # For a slice, CUDA may give the UUID of the whole card.
        return next(filter(None, map(self._by_uuid, filter(None, uuids))), None)

    def _by_uuid(self, uuid: str) -> NvidiaReader | None:
        """torch gives a UUID without its prefix."""
        if self.has_driver and uuid not in self._cards:
            names = [uuid] if uuid.startswith(("GPU-", "MIG-")) else [f"GPU-{uuid}", f"MIG-{uuid}"]
            handles = (_handle(pynvml.nvmlDeviceGetHandleByUUID, name) for name in names)
            handle = next((handle for handle in handles if handle is not None), None)
            self._cards[uuid] = None if handle is None else self._open(handle, uuid)
        return self._cards.get(uuid)

    def _open(self, handle: Any, found_as: str) -> NvidiaReader:
        uuid = _text(pynvml.nvmlDeviceGetUUID, handle)
        label = f"{_text(pynvml.nvmlDeviceGetName, handle)} {uuid}".strip()
        number = self._installed.index(uuid) if uuid and uuid in self._installed else None
        return NvidiaReader(handle, label, uuid or found_as, number, self._wanted)

    def close(self) -> None:
        if self.has_driver:
            self.has_driver = False
            for card in filter(None, self._cards.values()):
                card.close()
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _find_visible(self) -> list[str]:
        """The UUID of each CUDA device in turn, by CUDA's rules: the first invalid entry ends the list."""
        uuids = self._installed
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


def _installed() -> list[str]:
    """The UUID of each card, in the order of nvidia-smi."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    handles = [_handle(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    return ["" if handle is None else _text(pynvml.nvmlDeviceGetUUID, handle) for handle in handles]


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
