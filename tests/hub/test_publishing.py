"""When a point is published, and that it is right however its values travel."""

import collections

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support.simulation import Simulation
from trackmerge.model.manifest import Address
from trackmerge.model.visits import Visits
from trackmerge.publish.feed import HUB, Feed


def irregular(seed):
    return np.random.default_rng(seed).integers(-99, 99, 900).tolist()


OBSERVATION = st.tuples(
    st.integers(0, 3),  # rank
    st.sampled_from(["mean", "sum", "min", "max"]),
    st.integers(0, 3),  # step
    st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=3),
    st.sampled_from([0, 0.5, 1, 7]),  # weight
)


@seed(2026)
@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(OBSERVATION, min_size=1, max_size=40), st.randoms(use_true_random=False))
def test_any_split_over_ranks_calls_and_arrivals_gives_numpys_answer(tmp_path_factory, calls, random):
    job = Simulation(tmp_path_factory.mktemp("split"), 4)
    queues = [
        sorted((call for call in calls if call[0] == rank), key=lambda call: call[2]) for rank in range(4)
    ]
    while any(queues):
        rank, reduce, step, values, weight = random.choice([queue for queue in queues if queue]).pop(0)
        job.ranks[rank].log({reduce: np.array(values)}, step, weight, reduce)
        event = random.choice(["nothing", "frame", "frame", "repeat", "wait", "crash"])
        if event in ("frame", "repeat"):
            for data in [job.ranks[rank].frame()] * (1 + (event == "repeat")):
                job.receive(data)
                job.pipeline.tick(job.now)
        elif event == "wait":
            job.advance(12, interval=6)
        elif event == "crash":
            job.crash_hub()
    run = job.close()
    for key in ("mean", "sum", "min", "max"):
        expected = {}
        for step in range(4):
            pairs = [(v, w) for _, r, s, values, w in calls if (r, s) == (key, step) for v in values]
            values, weights = np.array(pairs).reshape(-1, 2).T
            if key == "mean" and weights.sum():
                expected[step] = np.average(values, weights=weights)
            elif key != "mean" and len(values):
                expected[step] = getattr(np, key)(values)
        last = {step: value for step, value, _ in sorted(run.points[key], key=lambda point: point[2])}
        assert last == pytest.approx(expected, rel=1e-9, abs=1e-6)
    assert "health/dropped_values" not in run.keys


def test_a_point_goes_out_as_soon_as_every_rank_has_left_it(tmp_path):
    job = Simulation(tmp_path, 2)
    for step in (0, 1):
        job.ranks[0].log({"loss": 1}, step)
    job.advance(5)
    assert job.run().history("loss") == []
    job.ranks[1].log({"loss": 3}, 1)  # It has passed step 0.
    job.advance()
    assert job.run().history("loss") == [(0, 1)]


def test_a_late_value_corrects_its_point(tmp_path):
    job = Simulation(tmp_path, 2)
    job.ranks[0].log({"loss": 1}, 10)
    job.ranks[0].log({"loss": 1}, 11)
    job.ranks[0].log({"val": 5}, 10)
    job.advance(11)
    assert job.run().history("loss") == [(10, 1)]
    job.ranks[1].log({"loss": 3, "val": 7}, 10)
    run = job.close()
    assert [value for step, value in run.history("loss") if step == 10] == [1, 2]
    assert run.history("val") == [(10, 6)]
    assert run.history("ranks/loss/rank_0") == [(10, 1), (11, 1)]
    first, corrected = (time for step, _, time in run.points["loss"] if step == 10)
    assert int(corrected * 1000) > int(first * 1000)


def test_points_that_were_logged_within_a_millisecond_keep_their_order_in_time(tmp_path):
    job = Simulation(tmp_path, 1)
    job.ranks[0].log({"other": 0}, 0)
    logged = [(step, epoch) for epoch in range(3) for step in (0, 1, 2, 1)]
    for step, epoch in logged:
        job.now += 0.0003
        job.ranks[0].log({"loss": epoch}, step)
    points = job.close().points["loss"]
    assert [
        point[:2] for point in sorted(points, key=lambda point: (int(point[2] * 1000), point[0]))
    ] == logged


def test_validation_batches_far_apart_make_one_point(tmp_path):
    job = Simulation(tmp_path, 2)
    for value in (1, 2, 6):
        for rank in job.ranks:
            rank.log({"val": value}, 100)
        job.advance(30)
    assert job.close().history("val") == [(100, 3)]


def test_a_rare_key_goes_out_once_training_has_moved_on(tmp_path):
    job = Simulation(tmp_path, 1)
    job.ranks[0].log({"val": 1}, 0)
    for step in range(11):
        assert not job.run().history("val") or step >= 10
        job.advance(1)
        job.ranks[0].log({"loss": 1}, step + 1)
    assert job.run().history("val") == [(0, 1)]


def test_an_idle_rank_finishes_its_point_at_the_stall_timeout(tmp_path):
    job = Simulation(tmp_path, 1, stall_timeout=20)
    job.ranks[0].log({"val": 1}, 0)
    job.advance(19)
    assert not job.run().history("val")
    job.advance(2)
    assert job.run().history("val") == [(0, 1)]


@pytest.mark.parametrize(("delay", "expected"), [(100, [2]), (130, [1, 2])])
def test_a_rank_that_has_not_connected_is_awaited_up_to_the_stall_timeout(tmp_path, delay, expected):
    job = Simulation(tmp_path, 2)
    job.ranks[0].log({"loss": 1}, 0)
    job.ranks[0].recorder.flush()
    job.advance(delay, ranks=[0], interval=5)
    job.ranks[1].log({"loss": 3}, 0)
    assert job.close().values("loss") == expected


def test_a_value_past_the_horizon_is_counted_not_published_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("trackmerge.merge.history._RECENT_BYTES", 4 * 2**20)  # For 65,000 of these points.
    job = Simulation(tmp_path, 2)
    for step in range(4_000):
        job.ranks[0].log({f"k{index}": 1 for index in range(20)}, step)
    job.advance(15)
    job.advance(150, interval=10)  # Past the stall timeout.
    job.ranks[1].log({"k0": 3}, 0)
    run = job.close()
    assert [value for step, value in run.history("k0") if step == 0] == [1]
    assert run.values("health/dropped_values") == [1]


def test_irregular_steps_of_a_lagging_rank_are_not_taken_for_late_ones(tmp_path):
    job = Simulation(tmp_path, 2)
    for rank in job.ranks:
        for index in range(1_000):
            rank.log({"return": 1}, 2 * index**2 + rank.number)
        job.advance(15)
    assert len(job.close().history("return")) == 2_000


def test_a_wide_call_after_many_narrow_ones_finds_room(tmp_path):
    job = Simulation(tmp_path, 1)
    for _ in range(10_000):
        job.ranks[0].log({"narrow": 1}, 0)
    job.ranks[0].log({f"class/{index}": 1 for index in range(1_000)}, 0)
    assert len(job.close().keys) == 1_001


def test_per_rank_series_follow_the_settings(tmp_path, caplog):
    def keys(name, **settings):
        job = Simulation(tmp_path / name, 3, **settings)
        for rank in job.ranks:
            rank.log({"train/loss": 1, "lr": 1})
        job.close()
        feed = Feed(job.attempt.records, job.attempt, job.manifest, 0, Address("object", "Sink"), HUB)
        feed.page(0)
        feed.finish()
        return {key for key in job.run().keys if key.endswith(("rank_2", "max"))}

    summaries = {"ranks/train/loss/max", "ranks/lr/max"}
    assert keys("globs", per_rank=("train/*",)) == summaries | {"ranks/train/loss/rank_2"}
    assert keys("none", per_rank=()) == keys("large", max_rank_series=2) == summaries
    assert "matched no key" not in caplog.text
    assert keys("misspelt", per_rank=("trian/*",)) == summaries
    assert caplog.text.count("TRACKMERGE_PER_RANK matched no key") == 1


@seed(2026)
@settings(deadline=None, database=None)
@given(st.lists(st.integers(-20, 20), max_size=200) | st.integers(0, 99).map(irregular))
def test_visit_numbers_never_repeat_and_are_exact_for_short_schedules(slots):
    visits, seen = Visits(), collections.defaultdict(list)
    for slot in slots:
        seen[slot].append(visits.add(slot))
        visits = Visits.load(visits.dump()) if slot == 0 else visits
    for numbers in seen.values():
        assert numbers == (list(range(len(numbers))) if len(slots) <= 200 else sorted(set(numbers)))
