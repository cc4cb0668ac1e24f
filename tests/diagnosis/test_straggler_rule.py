"""The rules for slow jobs, on surveys that are made up."""

import time

import numpy as np
import pytest

from tests.diagnosis.hub import Hub, points, surveys_of
from trackmerge.model.frames import ARRIVAL, Channel, Survey
from trackmerge.model.records import Key, Scope


def work(levels, steps=100):
    noise = np.random.default_rng(0).exponential(1.0, (len(levels), steps))
    return np.array(levels, float)[:, None] + noise


def passes(forward):
    return {"forward": forward, "backward": np.ones_like(forward)}


def rotating(ranks, extra, every=1):
    pauses = np.zeros((ranks, 100))
    steps = np.arange(0, 100, every)
    pauses[np.random.default_rng(1).integers(ranks, size=len(steps)), steps] = extra
    return pauses


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("levels", [[100, 300, 100, 100], [100, 300]])
def test_the_rank_is_named_once_with_host_phase_and_cost(levels, recorded):
    hub = Hub(len(levels))
    assert hub.observe({"forward": work(levels)}, recorded=recorded) == [("straggler", 1)]
    for part in ("rank 1 on host-1", "forward phase takes 301 ms", "against 101 ms", "200 ms of each", "66%"):
        assert part in hub.findings[0].text
    assert hub.findings[0].cost == pytest.approx(0.66, abs=0.01)
    waits = np.median([step.waiting for step in hub.steps], axis=0)
    assert waits[:2] == pytest.approx([200, 0] if recorded else [np.nan] * 2, abs=1, nan_ok=True)


def test_a_rank_that_slows_down_later_is_named_within_50_steps():
    forward = work([100] * 4, 400)
    forward[2, 300:] += 20
    hub = Hub(4)
    assert hub.observe({"forward": forward}) == [("straggler", 2)]
    assert 300 < hub.findings[0].step < 350


@pytest.mark.parametrize("when", [slice(0, 20), slice(40, 41), slice(40, 52), slice(0, None, 4)])
def test_warm_up_and_pauses_raise_nothing(when):
    forward = work([100] * 4)
    forward[1, when] += 5_000
    assert Hub(4).observe({"forward": forward}) == []


@pytest.mark.parametrize("levels", [[100, 104, 100, 100], [100, 300, 280, 100], [100, 140, 180, 260], [300]])
def test_weak_evidence_names_no_one(levels):
    assert Hub(len(levels)).observe({"forward": work(levels)}) == []


def test_a_finding_follows_the_evidence_and_is_told_again_only_when_it_gets_much_worse():
    timings = {"data": work([5, 5], 200), "forward": work([100, 115], 200)}
    timings["data"][1, 80:] += 150
    hub = Hub(2)
    assert hub.observe(timings) == [("straggler", 1)]
    (finding,) = hub.findings
    assert (finding.phase, finding.since_step, finding.until_step) == ("data", 80, None)
    assert finding.cost == pytest.approx(165 / 273, abs=0.01)
    assert [each.phase for each in hub.told] == ["forward", "data"]


def test_a_rank_that_has_recovered_was_slow():
    forward = work([100, 100], 400)
    forward[1, 10:60] += 90
    hub = Hub(2)
    hub.observe({"forward": forward})
    (finding,) = hub.findings
    assert (finding.since_step, finding.until_step, len(hub.told)) == (10, 59, 1)
    assert finding.text.startswith("rank 1 was slow from step 10 until step 59")


def test_two_slow_ranks_are_both_named_and_the_worse_first():
    assert Hub(8).observe({"forward": work([100, 100, 140, 100, 100, 190, 100, 100])}) == [
        ("straggler", 5, 2)
    ]


def test_nothing_lasting_is_said_of_a_moment():
    forward = work([4, 4], 300)
    forward[0, 50:100] += 6
    assert Hub(2).observe({"forward": forward}) == []


def test_a_loader_that_has_caught_up_was_the_bottleneck():
    data = work([150, 150], 200)
    data[:, 60:] = 1
    hub = Hub(2)
    assert hub.observe({"data": data, "forward": work([100, 100], 200)}) == [("input_bound",)]
    assert 59 <= hub.findings[0].until_step < 85


def test_a_rank_that_no_one_waits_for_is_no_straggler():
    assert Hub(4).observe({"forward": work([100, 100, 100, 300])}, meeting=False) == []


def test_a_clock_that_may_be_wrong_is_no_evidence():
    assert Hub(2).observe({"forward": work([100, 100])}, skew={1: 30}, doubt=0.03) == []
    assert Hub(2).observe({"forward": work([300, 100])}, skew={1: 30}, doubt=0.03) == [("straggler", 0)]


@pytest.mark.parametrize("told", [{"models": [1, 1, 2, 2]}, {"stages": [0, 0, 1, 1]}])
def test_stages_are_compared_only_with_their_like(told):
    hub = Hub(4, told.get("models"))
    found = hub.observe(passes(work([100, 150, 300, 300])), stages=told.get("stages"))
    assert found == [("straggler", 1), ("heavy_stage",)]
    assert "(ranks 2, 3)" in hub.findings[1].text
    assert hub.findings[1].cost == pytest.approx(1 / 3, abs=0.02)


def test_a_straggler_does_not_make_its_stage_heavy():
    assert Hub(4).observe(passes(work([100, 100, 100, 200])), stages=[0, 0, 1, 1]) == [("straggler", 3)]


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_a_slowest_rank_that_changes_is_an_imbalance(ranks):
    hub = Hub(ranks)
    assert hub.observe({"forward": work([100] * ranks) + rotating(ranks, 100)}) == [("imbalance",)]
    assert hub.findings[0].cost == pytest.approx(0.5 * (1 - 1 / ranks), abs=0.02)
    assert "pack them" in hub.findings[0].text


@pytest.mark.parametrize("kind", ["imbalance", "straggler"])
def test_the_garbage_collector_is_named_when_it_is_the_cause(kind):
    pauses = rotating(4, 150, every=2) if kind == "imbalance" else work([0, 50, 0, 0])
    hub = Hub(4)
    assert [found[0] for found in hub.observe({"forward": work([100] * 4) + pauses}, collecting=pauses)] == [
        kind
    ]
    assert "garbage collector" in hub.findings[0].text


def test_a_job_is_input_bound_only_if_every_rank_waits_for_data():
    hub = Hub(2)
    assert hub.observe({"data": work([150, 150]), "forward": work([100, 100])}) == [("input_bound",)]
    assert hub.findings[0].cost == pytest.approx(0.6, abs=0.01)
    assert Hub(2).observe({"data": work([5, 150]), "forward": work([100, 100])}) == [("straggler", 1)]


def test_a_slow_node_gets_one_message():
    levels = [100] * 128
    levels[16:24] = [130] * 8
    ((kind, *ranks),) = Hub(128).observe({"forward": work(levels)})
    assert (kind, sorted(ranks)) == ("straggler", list(range(16, 24)))


@pytest.mark.parametrize(("capped", "said"), [([0, 1, 0, 0], True), ([1, 1, 1, 1], False)])
def test_throttling_is_mentioned_where_the_peers_differ(capped, said):
    hub = Hub(4)
    names = [Key(f"gpu/{name}", Scope.RANK_SAMPLE) for name in ("throttled_power", "sm_clock_mhz")]
    hub.show(points(names, np.array([[capped, [1980, 1200, 1980, 1980]]] * 3, float)))
    hub.observe({"forward": work([100, 150, 100, 100])})
    assert ("throttled by its power limit" in hub.findings[0].text) == said
    assert "Its GPU runs at 1,200 MHz, the others at 1,980." in hub.findings[0].text


def test_a_check_can_be_turned_off():
    timings = {"data": work([150, 200]), "forward": work([100, 100])}
    assert Hub(2, disabled_checks=("straggler",)).observe(timings) == [("input_bound",)]


def one_step(arrivals, on_device=False):
    rows = np.array([(0, number, time, 0, 0) for number, time in enumerate(arrivals)], ARRIVAL)
    survey = Survey([0], ["forward"], np.float32(500).tobytes(), b"\0", [0.0], slots=[0], recorded=True)
    survey.channels, survey.arrivals = [Channel("0@0", 2, on_device)], rows.tobytes()
    return survey


@pytest.mark.parametrize(
    ("early", "late", "on_device", "waits"),
    [
        ([0.0, 0.1], [0.04, 0.13], False, [70, 0]),
        ([0.0, 0.15], [0.04, 0.13], False, [40, 20]),
        ([0.0, 0.01, 0.02], [0.04, 0.05, 0.06], False, [40, 0]),  # All three are under way at once.
        ([-0.045, -0.002], [-0.005, -0.012], True, [40, 10]),
    ],
)
def test_waiting_is_the_lag_behind_the_last_arrival(early, late, on_device, waits):
    hub = Hub(2)
    hub.survey([one_step(early, on_device), one_step(late, on_device)])
    assert hub.steps[0].waiting == pytest.approx(waits, abs=1e-3)


def test_a_step_with_a_collective_that_a_member_has_not_reported_is_not_measured():
    hub = Hub(2)
    hub.survey([one_step([0.0, 0.1]), one_step([0.04])])
    assert np.isnan(hub.steps[0].waiting).tolist() == [True, False]


def test_a_thousand_ranks_take_a_small_share_of_a_core():
    levels = [100] * 1024
    levels[700] = 125
    timings = {"forward": work(levels, 200)} | dict.fromkeys(("data", "backward"), np.ones((1024, 200)))
    hub, making, judging = Hub(1024), [], []
    for end in (64, 128, 192):
        began = time.thread_time()
        surveys = list(surveys_of(timings, range(end - 48, end)))
        making.append(time.thread_time() - began)
        hub.survey(surveys)
        judging.append(time.thread_time() - began - making[-1])
    # Making the surveys takes about 1% of the 6.4 s that they stand for, and slows down with the machine.
    assert min(judging) < 7 * max(making)
    assert [finding.ranks for finding in hub.findings] == [(700,)]


def test_one_long_hang_does_not_dilute_the_cost_of_data():
    data, forward, hub = work([150, 150]), work([100, 100]), Hub(2)
    data[:, -1], forward[:, -1] = 160, 30_000
    assert hub.observe({"data": data, "forward": forward}) == [("input_bound",)]
    assert hub.findings[0].cost == pytest.approx(0.6, abs=0.01)
