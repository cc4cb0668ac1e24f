"""Points that have left the hub's most recent ones are still found: by a rank that lags, and by a replay."""

import collections

import pytest

from tests.support.simulation import Simulation


@pytest.fixture(autouse=True)
def short_horizon(monkeypatch):
    """It holds about 6,000 points, so these stand for jobs that log fifty times as much."""
    monkeypatch.setattr("trackmerge.merge.history._RECENT_BYTES", 400_000)
    monkeypatch.setattr("trackmerge.merge.history._SEGMENT_BYTES", 2**15)
    monkeypatch.setattr("trackmerge.hub.pipeline._LEAST_HISTORY_BYTES", 0)


def train(job, seconds, keys, *, lag=0, steps=None, crash_at=None):
    """Ten steps a second. Rank 1 is `lag` seconds behind."""
    for second in range(seconds):
        for rank in job.ranks:
            first = 10 * (second - lag * rank.number)
            for step in range(max(first, 0), min(first + 10, steps or 10 * seconds)):
                rank.log({f"k{index}": rank.number for index in range(keys)}, step)
        job.advance(1, interval=1)
        if second == crash_at:
            job.crash_hub()


def ranks_of_points(job):
    counts = {}
    for record in job.attempt.records():
        for key, slot, count in record.points.table[["key", "slot", "count"]].tolist():
            counts[record.points.keys[key].name, slot] = count
    return collections.Counter(count for (name, _), count in counts.items() if name.startswith("k"))


@pytest.mark.parametrize(("lag", "crash_at"), [(60, None), (119, 100)])
def test_a_point_is_whole_if_its_rank_lags_by_less_than_the_stall_timeout(tmp_path, lag, crash_at):
    job = Simulation(tmp_path, 2, max_values_per_minute=100)
    train(job, 80 + lag, 20, lag=lag, steps=800, crash_at=crash_at)
    assert "health/dropped_values" not in job.close().keys
    assert ranks_of_points(job) == {2: 800 * 20}


def test_past_the_room_for_such_points_late_values_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("trackmerge.merge.history._OLDER_BYTES", 100_000)
    job = Simulation(tmp_path, 2, max_values_per_minute=100)
    train(job, 140, 20, lag=60, steps=800)
    dropped, partial = job.close().values("health/dropped_values")[-1], ranks_of_points(job)[1]
    assert 0 < partial <= dropped <= partial + 800  # The rest are step rates.


def test_a_restarted_hub_does_not_count_replayed_values_as_dropped(tmp_path):
    job = Simulation(tmp_path, 2, max_values_per_minute=100)
    train(job, 30, 50, crash_at=28)
    run = job.close()
    assert "health/dropped_values" not in run.keys
    assert run.history("k0") == [(step, 0.5) for step in range(300)]
