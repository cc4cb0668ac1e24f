import time
from types import SimpleNamespace

import psutil
import pytest

from tests.probes.machine import GIB, describe
from trackmerge.probes.host import HostProbe
from trackmerge.probes.process import ProcessProbe

V2 = {"groups": "0::/job/task\n", "mounts": [("/", "cg", "cgroup2", "rw")]}
V1 = {
    "groups": "3:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "mounts": [
        ("/docker/abc", "mem", "cgroup", "rw,memory"),
        ("/docker/abc", "cpu", "cgroup", "rw,cpu,cpuacct"),
    ],
}


def read(probe):
    return {key.name.partition("/")[2]: value for key, value in probe.read().items()}


@pytest.fixture
def host(tmp_path, monkeypatch):
    def make(**layout):
        monkeypatch.setattr(psutil, "PROCFS_PATH", describe(tmp_path, **layout))
        return HostProbe()

    return make


@pytest.mark.parametrize(
    ("layout", "files", "used", "percent"),
    [
        ({}, {}, 8, 12.5),
        (V2, {"cg/job/task/memory.max": "max", "cg/job/task/memory.current": GIB}, 8, 12.5),
        (V1, {"mem/memory.limit_in_bytes": 2**63 - 4096, "mem/memory.usage_in_bytes": GIB}, 8, 12.5),
        (
            V2,
            {
                "cg/job/task/memory.max": "max",
                "cg/job/memory.max": 4 * GIB,
                "cg/job/memory.current": 4 * GIB,
                "cg/job/memory.stat": f"anon 1\ninactive_file {GIB}",
            },
            3,
            75,
        ),
        (
            V1,
            {
                "mem/memory.limit_in_bytes": 4 * GIB,
                "mem/memory.usage_in_bytes": 3 * GIB,
                "mem/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}",
            },
            2,
            50,
        ),
    ],
)
def test_memory_is_the_containers_where_it_has_a_limit(host, layout, files, used, percent):
    readings = read(host(**layout, files=files))
    assert (readings["memory_used_gib"], readings["memory_percent"]) == (used, percent)


@pytest.mark.parametrize(
    ("layout", "quota", "usage", "form"),
    [
        (V2, {"cg/job/cpu.max": "50000 100000"}, "cg/job/cpu.stat", "usage_usec {}000"),
        (
            V1,
            {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000},
            "cpu/cpuacct.usage",
            "{}000000",
        ),
    ],
)
def test_cpu_is_a_share_of_the_containers_quota(host, tmp_path, layout, quota, usage, form):
    probe = host(**layout, files={**quota, usage: form.format(1000)})
    began = time.monotonic()
    assert "cpu_percent" not in read(probe)
    (tmp_path / usage).write_text(form.format(1050))
    time.sleep(0.2)
    percent = read(probe)["cpu_percent"]
    assert 10 / (time.monotonic() - began) <= percent <= 50  # 50 ms, of half a core for 200 ms or more.


def test_cpu_covers_only_the_containers_cpus(host, tmp_path, monkeypatch):
    def write_times(busy, idle):
        rows = {"cpu": (busy, idle), "cpu0": (0, idle), "cpu1": (busy, 0)}
        (tmp_path / "proc/stat").write_text(
            "".join(f"{n} {b} 0 0 {i} 0 0 0 0 0 0\n" for n, (b, i) in rows.items())
        )

    monkeypatch.setattr(psutil, "cpu_count", lambda: 2)
    probe = host(**V2, files={"cg/job/cpuset.cpus.effective": "1"})
    (tmp_path / "proc/stat").unlink()
    write_times(100, 100)
    read(probe)
    write_times(200, 200)
    assert read(probe)["cpu_percent"] == 100


def test_raid_and_bonds_do_not_count_twice(tmp_path, monkeypatch):
    for path in ("block/drive0/device", "block/md9", "class/net/port0", "class/net/bond9/lower_port0"):
        (tmp_path / path).mkdir(parents=True)
    counts, now = SimpleNamespace(), SimpleNamespace(monotonic=lambda: second)
    monkeypatch.setattr("trackmerge.probes.host._SYSFS", tmp_path)
    monkeypatch.setattr("trackmerge.probes.host.time", now)
    monkeypatch.setattr(psutil, "disk_io_counters", lambda *_, **__: dict.fromkeys(("drive0", "md9"), counts))
    monkeypatch.setattr(psutil, "net_io_counters", lambda *_, **__: dict.fromkeys(("port0", "bond9"), counts))
    probe = HostProbe()
    for second in range(2):
        counts.read_bytes = counts.write_bytes = counts.bytes_recv = counts.bytes_sent = second * GIB
        readings = read(probe)
    assert [value for name, value in readings.items() if name.endswith("per_second")] == [1024] * 4


def test_a_field_that_fails_is_absent_and_the_rest_go_on(host, tmp_path):
    probe = host(**V2, files={"cg/job/memory.max": GIB})
    (tmp_path / "proc/net").unlink()
    read(probe)
    readings = read(probe)
    assert "cpu_percent" in readings
    assert not [name for name in readings if name.startswith(("memory", "network"))]


def test_process_figures_follow_its_work():
    probe = ProcessProbe()
    began, spent = time.monotonic(), time.process_time()
    before = read(probe)
    held = b"x" * (GIB // 8)
    while time.process_time() - spent < 0.1:
        pass
    after = read(probe)
    assert "cpu_percent" not in before
    assert after["cpu_percent"] > 5 / (time.monotonic() - began)
    assert after["memory_gib"] - before["memory_gib"] == pytest.approx(len(held) / GIB, rel=0.2)
