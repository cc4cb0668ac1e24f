"""CPU, memory, disk and network of this node. Under a container's limit, CPU and memory are the container's."""

from __future__ import annotations

import contextlib
import statistics
import time
from functools import lru_cache
from pathlib import Path

import psutil

from trackmerge.probes import GIB, MIB, Rates, Readings, stat
from trackmerge.probes.cgroup import Limits

_CPU = stat("host/cpu_percent")
_MEMORY = stat("host/memory_used_gib", adds_up=True)
_MEMORY_SHARE = stat("host/memory_percent")
_DISK_READ = stat("host/disk_read_mib_per_second", adds_up=True)
_DISK_WRITE = stat("host/disk_write_mib_per_second", adds_up=True)
_RECEIVE = stat("host/network_receive_mib_per_second", adds_up=True)
_SEND = stat("host/network_send_mib_per_second", adds_up=True)
_SYSFS = Path("/sys")


class HostProbe:
    """Use it from one thread: psutil keeps its CPU baseline for each."""

    def __init__(self) -> None:
        self._rates = Rates()
        self._has_baseline = False
        self._limits = limits = Limits()
        cpus = psutil.cpu_count() or 1
        self._cpus = limits.cpus if 0 < len(limits.cpus) < cpus else []
        self._has_quota = limits.cores < (len(self._cpus) or cpus)
        self._total_memory: int | None = None

    def read(self) -> Readings:
        readings: Readings = {}
        for field in (self._cpu, self._memory, self._disk, self._network):
            with contextlib.suppress(OSError, psutil.Error, NotImplementedError, ValueError):
                readings.update(field())
        return readings

    def _cpu(self) -> Readings:
        if self._has_quota:
            used = self._limits.cpu_seconds() / self._limits.cores * 100
            return self._rates.per_second({_CPU: used}, time.monotonic())
        if self._cpus:
            each = psutil.cpu_percent(percpu=True)
            percent = statistics.fmean(each[cpu] for cpu in self._cpus if cpu < len(each))
        else:
            percent = psutil.cpu_percent()
        valid, self._has_baseline = self._has_baseline, True
        return {_CPU: percent} if valid else {}

    def _memory(self) -> Readings:
        self._total_memory = self._total_memory or psutil.virtual_memory().total
        if self._limits.memory < self._total_memory:
            used, total = self._limits.memory_used(), self._limits.memory
        else:
            memory = psutil.virtual_memory()
            used, total = memory.total - memory.available, memory.total
        return {_MEMORY: used / GIB, _MEMORY_SHARE: used / total * 100}

    def _disk(self) -> Readings:
        each = psutil.disk_io_counters(True, nowrap=False) or {}
        disks = [disk for name, disk in each.items() if _is_drive(name)]
        if not disks and (total := psutil.disk_io_counters(nowrap=False)):  # There is no sysfs.
            disks = [total]
        counters = {
            _DISK_READ: sum(disk.read_bytes for disk in disks) / MIB,
            _DISK_WRITE: sum(disk.write_bytes for disk in disks) / MIB,
        }
        return self._rates.per_second(counters if disks else {}, time.monotonic())

    def _network(self) -> Readings:
        links = [link for name, link in psutil.net_io_counters(True, nowrap=False).items() if _is_port(name)]
        counters = {
            _RECEIVE: sum(link.bytes_recv for link in links) / MIB,
            _SEND: sum(link.bytes_sent for link in links) / MIB,
        }
        return self._rates.per_second(counters if links else {}, time.monotonic())


@lru_cache(4_096)
def _is_drive(name: str) -> bool:
    """psutil's own total adds RAID, LVM and loop devices to the drives that hold them."""
    return (_SYSFS / "block" / name.replace("/", "!") / "device").exists()


@lru_cache(4_096)
def _is_port(name: str) -> bool:
    """The traffic of a bond, a bridge or a VLAN also passes an interface below it."""
    return name != "lo" and not any((_SYSFS / "class" / "net" / name).glob("lower_*"))
