"""The real pynvml module over the stand-in library. One process reads every case, so that none loads here."""

import os
import time

import pytest

from tests.support import inside

NOT_SUPPORTED, NO_DRIVER, NO_FUNCTION, GPU_LOST = 3, 9, 13, 15
# The variable, LOCAL_RANK, and the utilization of the card that this means.
CHOICES = [
    (None, 2, 25),
    ("3,1", 0, 35),
    ("3,1", 1, 15),
    ("3, 1", 1, 15),
    ("2", 3, 25),
    ("GPU-d3333333-3333-3333-3333-333333333333,GPU-ab111111-1111-1111-1111-111111111111", 1, 15),
    ("GPU-c2,GPU-ab", 0, 25),
    ("0,2,-1,1", 1, 25),
    ("0,2,-1,1", 2, None),
    ("3,9,1", 1, 35),
    ("GPU-a", 0, None),
    ("1,1", 0, None),
    ("", 0, None),
    ("-1", 0, None),
    ("NoDevFiles", 0, None),
]
CASES = {
    **{f"choice {n}": {"CUDA_VISIBLE_DEVICES": v, "LOCAL_RANK": r} for n, (v, r, _) in enumerate(CHOICES)},
    "usual": {},
    "torch": {"CUDA_VISIBLE_DEVICES": "0,1", "uuids": ["", "c2222222-2222-2222-2222-222222222222"]},
    "slurm": {"SLURM_LOCALID": 3},
    "slice": {
        "CUDA_VISIBLE_DEVICES": "MIG-e4444444-4444-4444-4444-444444444444",
        "NVML_HOPPER": 1,
        "pause": 0.15,
    },
    "everything": {"extra": ["*"], "pause": 0.3, "NVML_REASONS": 0x45},
    "hopper": {"extra": ["*"], "pause": 0.15, "NVML_HOPPER": 1},
    "hopper, too soon": {"NVML_HOPPER": 1, "NVML_FAIL_TENSOR": NOT_SUPPORTED, "pause": 0.03, "reads": 7},
    "hopper, slow once": {"NVML_HOPPER": 1, "NVML_POWER_DELAY": 120_000, "at first": "NVML_POWER_DELAY"},
    "some": {"extra": ["ecc_*", "gpu/energy_joules", "fan"]},
    "idle": {"NVML_REASONS": 0x1},
    "no ecc": {"extra": ["*"], "NVML_FAIL_ECC": NOT_SUPPORTED},
    "no power": {"NVML_FAIL_POWER": NOT_SUPPORTED},
    "lost": {"NVML_FAIL_POWER": GPU_LOST, "NVML_FAIL_TEMPERATURE": GPU_LOST},
    "old driver": dict.fromkeys(("NVML_FAIL_NEW_NAMES", "NVML_FAIL_MEMORY_V2", "NVML_FAIL_GPM"), NO_FUNCTION),
    "no driver": {"NVML_FAIL_INIT": NO_DRIVER},
}
USUAL = {
    "utilization_percent": 5,
    "memory_used_gib": 3,
    "power_watts": 250.5,
    "temperature_celsius": 61,
    "sm_clock_mhz": 1980,
    "throttled_power": 0,
    "throttled_thermal": 0,
    "throttled_hardware": 0,
}


def program(rank, cases):
    import ctypes
    import logging.handlers

    from trackmerge.probes.cuda import Devices
    from trackmerge.probes.gpu import GpuProbe

    logging.getLogger("trackmerge").addHandler(said := logging.handlers.BufferingHandler(1000))
    results = {}
    for name, case in cases.items():
        variables = {key: str(value) for key, value in case.items() if key.isupper() and value is not None}
        os.environ.update(variables)
        devices = Devices()
        if "uuids" in case:
            devices.uuids, devices.current = case["uuids"], 1
        probe, seen = GpuProbe(devices, 0, tuple(case.get("extra", ()))), {}
        for _ in range(case.get("reads", 2)):
            seen.update({key.name[4:]: value for key, value in probe.read().get(0, {}).items()})
            time.sleep(case.get("pause", 0))
            if "at first" in case:
                os.environ[case["at first"]] = "0"
        cards = [(card.label, card.errors) for card in probe.cards()]
        results[name] = {
            "seen": seen,
            "cards": cards,
            "said": [record.getMessage() for record in said.buffer],
        }
        probe.close()
        said.flush()
        for key in variables:
            del os.environ[key]
    library = ctypes.CDLL("libnvidia-ml.so.1")
    results["held"] = [ctypes.c_int.in_dll(library, name).value for name in ("references", "live_samples")]
    misuses = ctypes.c_int.in_dll(library, "misuses")
    results["misuses"] = misuses.value
    card, unversioned = ctypes.pointer(ctypes.c_int()), (ctypes.c_uint * 64)()
    results["refusals"] = [
        library.nvmlDeviceGetMemoryInfo_v2(card, unversioned),
        library.nvmlDeviceGetTemperatureV(card, unversioned),
        library.nvmlGpmQueryDeviceSupport(card, unversioned),
        library.nvmlGpmMetricsGet(unversioned),
    ]
    inside.tell("results", results)


@pytest.fixture(scope="module")
def results(shared_job, stand_in):
    shared_job.run(program, env={**stand_in, "LOCAL_RANK": None}, cases=CASES)
    return shared_job.hear("results")


@pytest.mark.parametrize("number", range(len(CHOICES)), ids=[f"{v}-{r}" for v, r, _ in CHOICES])
def test_a_rank_reads_the_card_that_cuda_would_give_it(results, number):
    result = results[f"choice {number}"]
    assert result["seen"].get("utilization_percent") == CHOICES[number][2]
    assert result["said"] == []


def test_torchs_uuid_beats_the_variable(results):
    assert results["torch"]["seen"]["utilization_percent"] == 25
    assert results["torch"]["cards"][0][0] == "Stand-in GPU-c2222222-2222-2222-2222-222222222222"


def test_slurms_local_rank_counts_too(results):
    assert results["slurm"]["seen"]["utilization_percent"] == 35


@pytest.mark.parametrize("case", ["usual", "idle"])
def test_the_default_fields(results, case):
    assert results[case]["seen"] == USUAL


def test_a_mig_slice_has_its_own_memory_and_activity(results):
    assert results["slice"]["seen"] == {
        "memory_used_gib": 1,
        "sm_activity_percent": 20,
        "tensor_activity_percent": 50,
    }
    assert results["slice"]["said"] == []


def test_extra_fields_have_the_units_of_their_names(results):
    seen = dict(results["everything"]["seen"])
    assert 75 <= seen.pop("energy_joules") < 2500  # 250 W for 0.3 s or more.
    links = {"pcie_send": 3, "pcie_receive": 30, "nvlink_send": 400, "nvlink_receive": 4000}
    assert {name: seen.pop(f"{name}_mib_per_second") for name in links} == pytest.approx(links, rel=0.4)
    assert seen == {
        **USUAL,
        "throttled_power": 1,
        "throttled_thermal": 1,
        "throttle_reasons": 0x45,
        "memory_utilization_percent": 12,
        "memory_clock_mhz": 2619,
        "power_limit_watts": 700,
        "ecc_corrected_errors": 9,
        "ecc_uncorrected_errors": 2,
    }


def test_hopper_adds_activity_and_its_own_link_rates(results):
    expected = {"sm_activity_percent": 20, "sm_occupancy_percent": 30, "tensor_activity_percent": 50}
    expected |= {"pcie_send_mib_per_second": 200, "pcie_receive_mib_per_second": 210}
    expected |= {"nvlink_receive_mib_per_second": 600, "nvlink_send_mib_per_second": 610}
    assert expected.items() <= results["hopper"]["seen"].items()
    assert results["hopper, too soon"]["seen"] == {**USUAL, "sm_activity_percent": 20}


def test_globs_choose_extra_fields_and_one_that_matches_none_is_pointed_out(results):
    extra = results["some"]["seen"].keys() - USUAL.keys()
    assert extra == {"ecc_corrected_errors", "ecc_uncorrected_errors", "energy_joules"}
    (message,) = results["some"]["said"]
    assert "'fan' in TRACKMERGE_EXTRA_STATS" in message


@pytest.mark.parametrize(
    ("case", "absent", "warnings"),
    [("no power", {"power_watts"}, 0), ("lost", {"power_watts", "temperature_celsius"}, 1)],
)
def test_a_field_that_fails_is_absent_and_the_rest_go_on(results, case, absent, warnings):
    assert results[case]["seen"] == {name: value for name, value in USUAL.items() if name not in absent}
    assert len(results[case]["said"]) == warnings
    assert {f"gpu/{name}" for name in absent} <= results[case]["cards"][0][1].keys()


def test_a_failed_counter_is_no_false_zero(results):
    assert results["everything"]["seen"].keys() - results["no ecc"]["seen"].keys() == {
        "ecc_corrected_errors",
        "ecc_uncorrected_errors",
    }


def test_an_old_driver_is_asked_by_the_old_names(results):
    assert results["old driver"]["seen"] == {**USUAL, "memory_used_gib": 3.5}
    assert results["old driver"]["said"] == []


def test_no_driver_gives_no_keys_and_no_noise(results):
    assert results["no driver"] == {"seen": {}, "cards": [], "said": []}


def test_every_struct_has_its_version_and_activity_samples_keep_their_distance(results):
    assert results["refusals"] == [25] * 4
    assert results["misuses"] == 0
    assert results["hopper, slow once"]["said"] == []


def test_closing_gives_back_exactly_what_was_taken(results):
    assert results["held"] == [0, 0]
