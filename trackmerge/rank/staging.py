"""Copies CUDA values to the host without waiting for the device.

The training thread queues a copy into pinned memory that it has filled with a marker. The sender sees that
the copy has landed when the marker is gone, by reading plain memory. So no other thread makes a CUDA call,
not even an event query, which would break a graph capture.
"""

from __future__ import annotations

import ctypes
import math
import threading
from typing import Any

import numpy as np

from trackmerge.probes import cuda

_MARKER = 0x7FF4_7261_636B_6D67  # A signalling NaN, which no conversion or arithmetic produces.
_BLOCK_VALUES = 8_192


class _Block:
    """Host memory that copies land in. It is reused once all of them have been read."""

    def __init__(self, size: int, pinned: bool) -> None:
        import torch

        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            self.tensor = torch.empty(size, dtype=torch.float64, device="cpu", pin_memory=pinned)
        if pinned:
            # Not even the interpreter's exit may free it: after a failed kernel, torch would abort the process there.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.tensor))
        self.values = self.tensor.numpy()
        self.bits = self.values.view(np.uint64)
        self.used = 0
        self.issued = self.returned = 0  # Each has one writing thread.


class Copy:
    """Some values on their way to the host."""

    def __init__(self, block: _Block, start: int, stop: int, waiting: list[PendingScalar]) -> None:
        self._block, self._span, self._waiting = block, slice(start, stop), waiting

    def landed(self) -> bool:
        """Once true, each PendingScalar of this copy has its value."""
        if self._waiting and not (self._block.bits[self._span] == np.uint64(_MARKER)).any():
            for later, value in zip(self._waiting, self._block.values[self._span].tolist(), strict=True):
                later.value = value
            self._waiting = []
            self._block.returned += 1
        return not self._waiting


class PendingScalar:
    """A number that is still on a device. It holds its tensor only until the copy is queued."""

    __slots__ = ("tensor", "value")
    value: float

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __float__(self) -> float:
        return self.value


class Staging:
    """Hands out host memory for copies, and reuses it."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._lock = threading.Lock()

    def copy(self, waiting: list[PendingScalar]) -> list[Copy]:
        import torch

        if (api := cuda.started()) and api.is_current_stream_capturing():
            # Only a weight gets this far. Its copy would join the graph, and each replay overwrite other values.
            for later in waiting:
                later.tensor, later.value = None, math.nan
            return []
        # Stacking mixed dtypes would round one to the other.
        groups: dict[tuple[Any, Any], list[PendingScalar]] = {}
        for later in waiting:
            groups.setdefault((later.tensor.device, later.tensor.dtype), []).append(later)
        copies = []
        for (device, _), group in groups.items():
            stacked = torch.stack([later.tensor for later in group]).double()
            block, start = self._reserve(len(group), pinned=device.type == "cuda")
            block.tensor[start : start + len(group)].copy_(stacked, non_blocking=True)
            copies.append(Copy(block, start, start + len(group), group))
            for later in group:
                later.tensor = None
        return copies

    def _reserve(self, count: int, pinned: bool) -> tuple[_Block, int]:
        with self._lock:
            for block in self._blocks:
                if block.returned == block.issued:
                    block.used = 0
                if block.used + count <= len(block.values):
                    break
            else:
                block = _Block(max(count, _BLOCK_VALUES), pinned)
                self._blocks.append(block)
            start, block.used = block.used, block.used + count
            block.issued += 1
        block.bits[start : start + count] = _MARKER
        return block, start


# One for the process, and never freed: releasing pinned memory is a CUDA call too, on whichever thread.
STAGING = Staging()
