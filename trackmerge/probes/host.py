"""CPU, memory, disk and network of this node."""

from __future__ import annotations

import contextlib
import time

import psutil

from trackmerge.probes import GIB, MIB, Rates, Readings, stat

_CPU = stat("host/cpu_percent")
_MEMORY = stat("host/memory_used_gib", adds_up=True)
_DISK_READ = stat("host/disk_read_mib_per_second", adds_up=True)
_DISK_WRITE = stat("host/disk_write_mib_per_second", adds_up=True)
_RECEIVE = stat("host/network_receive_mib_per_second", adds_up=True)
_SEND = stat("host/network_send_mib_per_second", adds_up=True)


class HostProbe:
    """Use it from one thread: psutil keeps its CPU baseline for each."""

    def __init__(self) -> None:
        self._rates = Rates()
        self._has_baseline = False

    def read(self) -> Readings:
        readings: Readings = {}
        for field in (self._cpu, self._memory, self._disk, self._network):
            with contextlib.suppress(OSError, psutil.Error, NotImplementedError, ValueError):
                readings.update(field())
        return readings

    def _cpu(self) -> Readings:
        percent, valid, self._has_baseline = psutil.cpu_percent(), self._has_baseline, True
        return {_CPU: percent} if valid else {}

    def _memory(self) -> Readings:
        memory = psutil.virtual_memory()
        return {_MEMORY: (memory.total - memory.available) / GIB}

    def _disk(self) -> Readings:
        disk = psutil.disk_io_counters(nowrap=False)
        counters = {_DISK_READ: disk.read_bytes / MIB, _DISK_WRITE: disk.write_bytes / MIB} if disk else {}
        return self._rates.per_second(counters, time.monotonic())

    def _network(self) -> Readings:
        links = [link for name, link in psutil.net_io_counters(True, nowrap=False).items() if name != "lo"]
        counters = {
            _RECEIVE: sum(link.bytes_recv for link in links) / MIB,
            _SEND: sum(link.bytes_sent for link in links) / MIB,
        }
        return self._rates.per_second(counters if links else {}, time.monotonic())
