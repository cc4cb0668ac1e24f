"""AMD cards, on trees of files with the shape that the amdgpu driver gives them."""

import sys
import types
import uuid

import pytest

import trackmerge
from tests.support import inside
from trackmerge.probes import amd
from trackmerge.probes.cuda import Devices
from trackmerge.probes.gpu import GpuProbe

IDS = [0x00AB_0000_0000_0001, 0xAC11_0000_0000_0002, 0xAC22_0000_0000_0003, 0]
VARIABLES = {name: f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA")}
USUAL = {
    "utilization_percent": 5,
    "memory_used_gib": 3,
    "power_watts": 250.5,
    "temperature_celsius": 61,
    "sm_clock_mhz": 1700,
}


def lay_out(root, ids=IDS, partitions=1):
    """Card n is 5 + 10 n percent busy. Eight CPU nodes come first, so that node 10 follows node 9."""
    files = {f"sys/class/kfd/kfd/topology/nodes/{node}/properties": "simd_count 0" for node in range(8)}
    for card, unique_id in enumerate(ids):
        for partition in range(partitions):
            number, bus = card * partitions + partition, 0xC0 - card
            facts = {"simd_count": 416, "drm_render_minor": 128 + number, "unique_id": unique_id}
            facts |= {"domain": 0, "location_id": bus << 8 | partition}
            text = "\n".join(f"{name} {value}" for name, value in facts.items())
            files[f"sys/class/kfd/kfd/topology/nodes/{8 + number}/properties"] = text
            files[f"dev/dri/renderD{128 + number}"] = ""
            place = f"devices/platform/xcp.{number}" if partition else f"bus/pci/devices/0000:{bus:02x}:00.0"
            files[f"sys/{place}/uevent"] = ""
            (link := root / f"sys/class/drm/renderD{128 + number}/device").parent.mkdir(parents=True)
            link.symlink_to(root / "sys" / place)
        sensors = {"power1_average": 250_500_000, "power1_cap": 700_000_000}
        sensors |= {
            "temp1_label": "edge",
            "temp1_input": 50_000,
            "temp2_label": "junction",
            "temp2_input": 61_000,
        }
        sensors |= {
            "freq1_label": "sclk",
            "freq1_input": 17 * 10**8,
            "freq2_label": "mclk",
            "freq2_input": 10**9,
        }
        own = {"gpu_busy_percent": 5 + 10 * card, "mem_busy_percent": 12, "mem_info_vram_used": 3 * 2**30}
        own |= {"product_name": "Stand-in", **{f"hwmon/hwmon7/{name}": v for name, v in sensors.items()}}
        files |= {f"sys/bus/pci/devices/0000:{bus:02x}:00.0/{name}": value for name, value in own.items()}
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    return root / "sys/class/drm/renderD128/device"


@pytest.fixture
def probe(tmp_path, monkeypatch):
    monkeypatch.setattr(amd, "ROOT", tmp_path)
    monkeypatch.setitem(sys.modules, "torch.version", types.SimpleNamespace(hip="7.0", cuda=None))

    def make(local_rank=0, extra=(), devices=None, **variables):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        for name, variable in VARIABLES.items():
            monkeypatch.delenv(variable, raising=False)
            if name in variables:
                monkeypatch.setenv(variable, variables[name])
        return GpuProbe(devices or Devices(), 0, extra)

    return make


def read(probe):
    return {key.name[4:]: value for key, value in probe.read().get(0, {}).items()}


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, [0, 1, 2, 3]),
        *(({name: "3,1"}, [3, 1]) for name in VARIABLES),
        *(({name: " 3, 1,"}, [3, 1]) for name in VARIABLES),
        *(({name: "GPU-ac22000000000003,0,GPU-AC1"}, [2, 0, 1]) for name in VARIABLES),
        *(({name: "0,2,-1,1"}, [0, 2]) for name in VARIABLES),
        *(({name: text}, []) for name in VARIABLES for text in ("", "9,1", "GPU-ff", "NoDevFiles")),
        ({"ROCR": "GPU-00ab000000000001,3"}, [0, 3]),
        ({"ROCR": "1,2,1,3"}, [1, 2]),
        ({"HIP": "1,2,1,3"}, [1, 2, 3]),
        ({"ROCR": "0,3,GPU-ac"}, [0, 3]),
        ({"ROCR": "3,2,1", "HIP": "2,0"}, [1, 3]),
        ({"ROCR": "3,2,1", "CUDA": "2,0"}, [1, 3]),
        ({"ROCR": "3,2,1", "HIP": "1,2", "CUDA": "2,0"}, [2, 1]),
        ({"ROCR": "2,3", "HIP": "2,3"}, []),
    ],
    ids=str,
)
def test_a_rank_reads_the_card_that_rocm_would_give_it(probe, tmp_path, variables, cards):
    lay_out(tmp_path)
    busy = [read(probe(rank, **variables)).get("utilization_percent") for rank in range(4)]
    assert busy == [5 + 10 * card for card in cards] + [None] * (4 - len(cards))


def test_torchs_uuid_beats_the_variables(probe, tmp_path):
    lay_out(tmp_path)
    (devices := Devices()).current, devices.uuids = 0, [str(uuid.UUID(bytes=b"ac22000000000003"))]
    assert [card.label for card in probe(devices=devices).cards()] == ["Stand-in GPU-ac22000000000003"]


def test_cards_that_a_container_hides_are_not_counted(probe, tmp_path):
    lay_out(tmp_path)
    (tmp_path / "sys/class/kfd/kfd/topology/nodes/8/properties").unlink()
    (tmp_path / "dev/dri/renderD129").unlink()
    assert [read(probe(rank))["utilization_percent"] for rank in (0, 1)] == [25, 35]


def test_fields_have_the_units_of_their_names(probe, tmp_path):
    lay_out(tmp_path)
    assert read(probe()) == USUAL
    extra = {"memory_utilization_percent": 12, "power_limit_watts": 700, "memory_clock_mhz": 1000}
    assert read(probe(extra=("*",))) == {**USUAL, **extra}


def test_a_card_with_other_sensors_is_read_from_those(probe, tmp_path, caplog):
    sensors = lay_out(tmp_path) / "hwmon/hwmon7"
    (sensors / "power1_average").rename(sensors / "power1_input")
    for name in ("temp2_label", "temp2_input", "freq1_input"):
        (sensors / name).unlink()
    expected = {**USUAL, "temperature_celsius": 50}
    del expected["sm_clock_mhz"]
    assert (read(probe()), caplog.messages) == (expected, [])


def test_a_field_that_fails_is_absent_with_one_warning_and_comes_back(probe, tmp_path, caplog):
    (busy := lay_out(tmp_path) / "gpu_busy_percent").write_text("")
    gpu = probe()
    assert read(gpu).keys() == read(gpu).keys() == USUAL.keys() - {"utilization_percent"}
    assert len(caplog.messages) == 1 and "gpu/utilization_percent" in gpu.cards()[0].errors
    busy.write_text("5\n")
    assert read(gpu) == USUAL


@pytest.mark.parametrize("hidden", [False, True], ids=["shared id", "first partition hidden"])
def test_a_later_partition_has_its_cards_figures_but_none_that_add_up(probe, tmp_path, hidden):
    lay_out(tmp_path, IDS[:2], partitions=4)
    if hidden:
        (tmp_path / "sys/class/kfd/kfd/topology/nodes/12/properties").unlink()
    assert read(probe(5)) == {"utilization_percent": 15, "temperature_celsius": 61, "sm_clock_mhz": 1700}


def test_a_cuda_build_of_torch_does_not_report_the_processors_own_graphics(probe, tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.delitem(sys.modules, "torch.version")
    gpu = probe()
    monkeypatch.setitem(sys.modules, "torch.version", types.SimpleNamespace(hip=None, cuda="13.0"))
    gpu.read()
    assert not [card for card in gpu.cards() if "Stand-in" in card.label]
    gpu.close()


def partitioned(rank):
    import types
    from pathlib import Path

    from trackmerge.probes import amd

    amd.ROOT, sink = Path.cwd(), inside.FileSink()
    sys.modules["torch.version"] = types.SimpleNamespace(hip="7.0")
    with trackmerge.wrap(sink, sample_interval="100ms", flush_interval="100ms"):
        inside.until(
            lambda: [value for _, value in sink.history("gpu/utilization_percent/mean")].count(10) > 3
        )


def test_the_power_of_a_partitioned_card_counts_once(job):
    lay_out(job.folder, IDS[:2], partitions=2)
    job.run(partitioned, 4, env=lambda rank: {**dict.fromkeys(VARIABLES.values()), VARIABLES["ROCR"]: rank})
    run = job.sink()
    assert [set(run.values(f"gpu/utilization_percent/rank_{rank}")) for rank in range(4)] == [
        {5},
        {5},
        {15},
        {15},
    ]
    assert (max(run.values("gpu/power_watts/sum")), max(run.values("gpu/memory_used_gib/sum"))) == (501, 6)
    assert job.warnings() == []
