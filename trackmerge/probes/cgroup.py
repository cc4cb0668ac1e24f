"""The limits that a container or a scheduler puts on this process, from Linux's control groups, v1 or v2."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import psutil


class Limits:
    """Each limit is infinite where there is none. Usage is that of the group which sets the limit."""

    def __init__(self) -> None:
        groups = _groups()
        self.memory, self._memory_group = _tightest(groups.get("memory") or groups.get("", []), _memory_limit)
        self.cores, group = _tightest(groups.get("cpu") or groups.get("", []), _core_limit)
        self._cpu_group = group
        if group and "cpuacct" in groups:  # In v1, usage may be in a tree of its own.
            self._cpu_group = groups["cpuacct"][: groups["cpu"].index(group) + 1][-1]
        self.cpus = _cpus(groups.get("cpuset") or groups.get("", []))

    def memory_used(self) -> float:
        """In bytes. Like `docker stats`, it leaves out the file cache that the kernel can drop."""
        group = self._memory_group
        used = _read(group, "memory.current") or _read(group, "memory.usage_in_bytes")
        stats = _table(_read(group, "memory.stat"))
        return max(int(used) - int(stats.get("total_inactive_file") or stats.get("inactive_file", "0")), 0)

    def kills_for_memory(self) -> int:
        """How many processes the kernel has killed in the group that limits the memory, or else on the node."""
        text = _read(self._memory_group, "memory.events") or _read(self._memory_group, "memory.oom_control")
        return int(_table(text or _read(Path("/proc"), "vmstat")).get("oom_kill", 0))

    def cpu_seconds(self) -> float:
        if nanoseconds := _read(self._cpu_group, "cpuacct.usage"):
            return int(nanoseconds) / 1e9
        return int(_table(_read(self._cpu_group, "cpu.stat")).get("usage_usec", "")) / 1e6


def _read(folder: Path | None, name: str) -> str:
    with contextlib.suppress(OSError):
        if folder:
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                return file.read().decode(errors="replace").strip()
    return ""


def _table(text: str) -> dict[str, str]:
    words = text.split()
    return dict(zip(words[::2], words[1::2], strict=False))


def _groups() -> dict[str, list[Path]]:
    """For each controller ("" in v2), the folders of this process's group and its parents, outermost first."""
    own = Path(getattr(psutil, "PROCFS_PATH", "/proc"), "self")
    lines = [line.split(":", 2) for line in _read(own, "cgroup").splitlines()]
    paths = {name: PurePosixPath(line[2]) for line in lines if len(line) == 3 for name in line[1].split(",")}
    groups = {}
    for line in _read(own, "mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(source) < 3 or source[0] not in ("cgroup", "cgroup2"):
            continue
        for name in paths.keys() & (source[2].split(",") if source[0] == "cgroup" else [""]):
            # A container often has its own group mounted as the root.
            parts = paths[name].relative_to(mount[3]).parts if paths[name].is_relative_to(mount[3]) else ()
            groups[name] = [Path(mount[4], *parts[:depth]) for depth in range(len(parts) + 1)]
    return groups


def _tightest(folders: list[Path], limit_of: Callable[[Path], float]) -> tuple[float, Path | None]:
    limits = [(limit_of(folder), folder) for folder in folders]
    return min((pair for pair in limits if pair[0] < math.inf), default=(math.inf, None))


def _memory_limit(folder: Path) -> float:
    limit = _read(folder, "memory.max") or _read(folder, "memory.limit_in_bytes")
    return int(limit) if limit.isdecimal() and int(limit) else math.inf


def _core_limit(folder: Path) -> float:
    words = _read(folder, "cpu.max").split() or [
        _read(folder, f"cpu.cfs_{n}_us") for n in ("quota", "period")
    ]
    return int(words[0]) / int(words[1]) if len(words) == 2 and all(map(str.isdecimal, words)) else math.inf


def _cpus(folders: list[Path]) -> list[int]:
    """The CPUs that the group may use, from a list such as 0-3,8."""
    names = ("cpuset.cpus.effective", "cpuset.effective_cpus")
    text = next(filter(None, (_read(folder, name) for folder in reversed(folders) for name in names)), "")
    spans = [span.split("-") for span in text.split(",") if span]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]
