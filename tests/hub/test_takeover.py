"""A new hub takes over points that are older than the last rotation of the frames."""

from tests.support.simulation import Simulation


def in_order_of_time(run, key):
    return [(step, value) for step, value, _ in sorted(run.points[key], key=lambda point: point[2])]


def test_a_point_that_waits_for_long_survives_two_crashes(tmp_path):
    job = Simulation(tmp_path, 2)
    job.ranks[0].log({"seen": 1}, 0, reduce="sum")
    job.ranks[0].recorder.flush()
    job.ranks[1].log({"seen": 2}, 0, reduce="sum")
    for _ in range(2):
        job.advance(40)
        job.crash_hub()
    assert job.close().history("seen") == [(0, 3)]


def test_a_lost_ranks_share_of_a_waiting_point_survives_a_crash(tmp_path):
    job = Simulation(tmp_path, 2)
    for rank in job.ranks:
        rank.log({"seen": 1}, 0, reduce="sum")
    job.advance(25)
    job.ranks.pop()
    job.advance(10)
    job.pipeline.lose(1)
    job.advance(30)
    job.crash_hub()
    assert job.close().history("seen") == [(0, 2)]


def test_a_late_value_corrects_a_point_from_long_before_the_crash(tmp_path):
    job = Simulation(tmp_path, 2)
    for name in ("first", "loss"):
        job.ranks[0].log({name: 1}, 0)
        job.ranks[0].recorder.flush()
    job.advance(100)
    job.crash_hub()
    job.ranks[1].log({"loss": 3}, 0)
    run = job.close()
    assert in_order_of_time(run, "loss") == [(0, 1), (0, 2)]
    assert "health/dropped_values" not in run.keys


def test_a_correction_follows_its_point_in_time_although_the_step_has_later_rows(tmp_path):
    job = Simulation(tmp_path, 2)
    for name in ("first", "second", "loss"):
        job.ranks[0].log({name: 1}, 0)
    for name in ("first", "second", "loss", "much later"):
        job.ranks[0].log({name: 1}, 0 if name == "much later" else 1)
        job.advance(3)
    job.ranks[0].recorder.flush()
    job.advance(20)
    job.ranks[1].log({"loss": 3}, 0)
    assert [value for step, value in in_order_of_time(job.close(), "loss") if step == 0] == [1, 2]
