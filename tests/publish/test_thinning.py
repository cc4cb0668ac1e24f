"""What reaches a tracker stays within the budget, and keeps what matters."""

import math
import random

import pytest

from tests.support.simulation import Simulation
from trackmerge.probes import stat

STATS = [stat("gpu/utilization_percent"), *(stat(f"gpu/field_{index}") for index in range(19))]


def spent(run, curves=()):
    return sum(len(points) for key, points in run.points.items() if key not in curves)


def test_512_ranks_give_summaries_and_the_worst_rank(tmp_path):
    job = Simulation(tmp_path, 512)
    for second in range(10):
        for rank in job.ranks:
            rank.sample(dict.fromkeys(STATS, 99 if (rank.number, second) == (317, 4) else 50))
        job.advance(1, interval=1)
    run = job.close()
    name = "gpu/utilization_percent"
    assert run.values(f"{name}/max") == [50] * 4 + [99] + [50] * 5
    assert run.values(f"{name}/max_rank")[4] == 317
    assert not any("/rank_" in key for key in run.keys)
    assert spent(run) <= 30_000


@pytest.mark.parametrize(("ranks", "budget"), [(8, 30_000), (8, 3_000), (64, 30_000), (4, 100)])
def test_thinning_keeps_curves_whole_and_spikes_in_place(tmp_path, ranks, budget):
    job = Simulation(tmp_path, ranks, max_values_per_minute=budget)
    names, seconds = [f"k{index}" for index in range(20 if budget > 100 else 1)], 40
    for step in range(seconds * 10):
        for rank in job.ranks:
            odd = {(3, 333): 1000, (2, 351): -1000, (1, 380): math.nan}.get((rank.number, step))
            rank.log({**dict.fromkeys(names, step % 7), "k0": odd or step % 7}, step)
            if step % 10 == 0:
                rank.sample({STATS[0]: 100 if (rank.number, step) == (1, 350) else 10 + step % 3})
        job.now += 0.1
        if step % 5 == 4:
            job.now -= 0.5
            job.advance()
    run = job.close()
    assert all([step for step, _ in run.history(name)] == list(range(seconds * 10)) for name in names)
    assert spent(run, [*names, "rate/steps_per_second"]) <= budget * (1 + seconds / 60)
    assert 100 in run.values("gpu/utilization_percent/max")
    assert (380, 1) in run.history("ranks/k0/nonfinite")
    if budget > 100:
        assert 100 in run.values("gpu/utilization_percent/rank_1")
        assert len(run.values("gpu/utilization_percent/mean")) == seconds  # Samples are served first.
        assert (333, 1000) in run.history("ranks/k0/rank_3")
        assert (351, -1000) in run.history("ranks/k0/rank_2")
        assert (333, 1000) in run.history("ranks/k0/max")
        assert (333, 3) in run.history("ranks/k0/max_rank")
        assert (351, -1000) in run.history("ranks/k0/min")


def test_nothing_is_thinned_within_the_budget(tmp_path):
    job = Simulation(tmp_path, 2)
    for rank in job.ranks:
        for step in range(2_000):
            rank.log({"loss": step}, step)
    job.advance(2)
    assert job.close().history("ranks/loss/rank_1") == [(step, step) for step in range(2_000)]


@pytest.mark.parametrize("with_nans", [False, True])
def test_a_backlog_keeps_each_ranks_spike(tmp_path, with_nans):
    job = Simulation(tmp_path, 32, max_values_per_minute=3_000)
    for step in range(300):
        for rank in job.ranks:
            value = 1000 + rank.number if step == 151 else step % 7
            rank.log({"loss": math.nan if with_nans and step % 3 == 0 else value}, step)
    run = job.close()
    assert (151, 1003) in run.history("ranks/loss/rank_3")
    assert spent(run, ["loss", "rate/steps_per_second"]) <= 3_000


def test_spikes_of_one_size_all_survive_however_long_the_windows_are(tmp_path):
    job, dice = Simulation(tmp_path, 4, max_values_per_minute=300), random.Random(0)
    spikes = [150, 153, 240, 241, 390]
    for step in range(400):
        for rank in job.ranks:
            values = {f"k{index}": dice.gauss(1, 0.1) for index in range(5)}
            rank.log(values | ({"k0": 9} if rank.number == 2 and step in spikes else {}), step)
        job.advance()
    run = job.close()
    assert len(run.history("ranks/k0/rank_2")) < 40
    for name in ("ranks/k0/rank_2", "ranks/k0/max"):
        assert [step for step, value in run.history(name) if value == 9] == spikes
    assert [step for step, _ in run.history("ranks/k0/max_rank")] == [
        step for step, _ in run.history("ranks/k0/max")
    ]


@pytest.mark.parametrize("ending", ["closed", "lost"])
def test_a_summary_across_ranks_ends_with_the_last_sample_that_had_them_all(tmp_path, ending):
    job, heat = Simulation(tmp_path, 3), stat("gpu/temperature_celsius")
    for second in range(10):
        for rank in job.ranks:
            rank.sample({heat: [64, 70, 83][rank.number]})
        job.advance(1)
        while second == 5 and len(job.ranks) > 1:
            rank = job.ranks.pop()
            job.receive(rank.frame(closed=True)) if ending == "closed" else job.pipeline.lose(rank.number)
    run = job.close()
    assert run.values(f"{heat.name}/max") == [83] * 6 and run.values(f"{heat.name}/max_rank") == [2] * 6
    assert run.values(f"{heat.name}/rank_0") == [64] * 10
