"""SM and tensor-core activity, from the performance monitor (GPM) of Hopper and later cards."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

import pynvml

from trackmerge.model.records import Key
from trackmerge.probes import Readings

_LEAST_SPAN = 0.11  # GPM needs over 100 ms between two samples.


class Activity:
    """Each reading covers the time since the one before, so nothing has to wait."""

    def __init__(self, handle: Any, metrics: dict[Key, int]) -> None:
        self._handle, self._instance = _whole_card(handle)
        if not pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._keys = list(metrics)
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version, self._request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(metrics)
        for index, number in enumerate(metrics.values()):
            self._request.metrics[index].metricId = number
        self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        self._sampled: float | None = None

    def read(self) -> Readings:
        if self._sampled is not None and time.monotonic() - self._sampled < _LEAST_SPAN:
            return {}
        older, newer = self._samples
        if self._instance is None:
            pynvml.nvmlGpmSampleGet(self._handle, newer)
        else:
            pynvml.nvmlGpmMigSampleGet(self._handle, self._instance, newer)
        first, self._sampled, self._samples = self._sampled is None, time.monotonic(), [newer, older]
        if first:
            return {}
        self._request.sample1, self._request.sample2 = older, newer
        results = zip(self._keys, pynvml.nvmlGpmMetricsGet(self._request).metrics, strict=False)
        return {key: got.value for key, got in results if not got.nvmlReturn and math.isfinite(got.value)}

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlGpmSampleFree(self._samples.pop())


def _whole_card(handle: Any) -> tuple[Any, int | None]:
    """A MIG slice is sampled through its card, by its instance number."""
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceIsMigDeviceHandle(handle):
            card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
            return card, pynvml.nvmlDeviceGetGpuInstanceId(handle)
    return handle, None
