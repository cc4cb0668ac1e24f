"""What we add to an MLflow run stays within its allowance, and within a fifth of a known limit."""

import math
from collections import Counter

import pytest

from tests.support import runs
from tests.support.simulation import EPOCH, Simulation, row
from trackmerge import settings
from trackmerge.backends.mlflow import limits
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.merge import rationing
from trackmerge.merge.rationing import DAY, Rationer
from trackmerge.model.manifest import Address, Ration, Volume
from trackmerge.model.records import Series, SeriesRow, Statistic
from trackmerge.probes import stat

UTILIZATION, POWER = stat("gpu/utilization_percent"), stat("gpu/power_watts")


def run_job(folder, monkeypatch, **given):
    """Two minutes of two ranks, with an allowance that lasts for the first 20 s."""
    monkeypatch.setattr(rationing, "_AT_START", 800)
    config = settings.load(given)
    sinks = [Address("mlflow", "MLflow", volume=Volume.of(config)), Address("wandb", "W&B")]
    job = Simulation(folder, 2, sinks=sinks, chosen=config.chosen)
    for step in range(120):
        for rank in job.ranks:
            spike = (step, rank.number) == (77, 1)
            rank.log({"loss": 1000 if spike else math.nan if step == 90 else step % 5}, step)
            rank.sample({UTILIZATION: 0 if spike else 90 + step % 3, POWER: 300 + step % 7})
        job.advance(1)
    whole, rationed = job.close(), runs.Run()
    for entry in job.attempt.entries(rationed=True):
        for each in entry.rows:
            for name, value in each.values.items():
                rationed.points[name].append((each.step, value, each.time))
    return whole, rationed


def test_past_the_allowance_spikes_and_the_gpus_windows_stay(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "trackmerge")
    whole, rationed = run_job(tmp_path, monkeypatch)
    assert len(whole.history("ranks/loss/rank_1")) == len(rationed.history("loss")) == 120
    assert rationed.history("ranks/loss/rank_1")[:15] == whole.history("ranks/loss/rank_1")[:15]
    assert len(rationed.history("ranks/loss/rank_1")) < 60 > len(rationed.history("rate/steps_per_second"))
    assert (77, 1000) in rationed.history("ranks/loss/rank_1") and (77, 1) in rationed.history(
        "ranks/loss/max_rank"
    )
    assert math.isnan(dict(rationed.history("ranks/loss/rank_0"))[90])
    name = "gpu/utilization_percent/rank_1"
    assert 0 in rationed.values(name)
    assert {time // 30 for time in rationed.times(name)} == {time // 30 for time in whole.times(name)}
    assert caplog.text.count("Set TRACKMERGE_MAX_VALUES_PER_MINUTE to lift this") == 1


def test_a_chosen_sample_interval_keeps_every_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKMERGE_SAMPLE_INTERVAL", "1s")
    whole, rationed = run_job(tmp_path, monkeypatch)
    assert rationed.history("gpu/power_watts/rank_0") == whole.history("gpu/power_watts/rank_0")
    assert len(rationed.history("ranks/loss/rank_0")) < 120


def test_a_chosen_budget_lifts_the_allowance_even_if_it_is_the_default(tmp_path, monkeypatch):
    whole, rationed = run_job(tmp_path, monkeypatch, max_values_per_minute=30_000)
    assert str(sorted(rationed.points.items())) == str(sorted(whole.points.items()))


def test_a_new_hub_gets_no_new_allowance(tmp_path):
    job = Simulation(tmp_path, 1)
    job.ranks[0].sample({POWER: 1})
    job.advance(5)
    job.pipeline.save_status()
    spent = job.attempt.status().ration.spent
    job.crash_hub()
    job.pipeline.save_status()
    assert job.attempt.status().ration.spent == spent > 0


@pytest.mark.parametrize(("volume", "days"), [(Volume(), 3), (Volume(daily=False, quota=200_000), 30)])
def test_long_runs_stay_within_their_allowance_and_never_go_silent(volume, days):
    rationer, added = Rationer(volume, Ration(), 0.0), Counter()
    lines = [Series(POWER, Statistic.MEMBER, member) for member in range(400)]
    for now in range(0, int(days * DAY), 20 * days):
        rows = [SeriesRow(None, EPOCH + now, dict.fromkeys(lines, float(now % 7)))]
        taken = rationer.take(rows, now)
        added[now // DAY] += sum(len(each.values) for each in (rows if taken is None else taken))
        if volume.quota and now > 5 * DAY:
            break
    assert all(added[day] for day in range(3))
    if volume.quota:
        assert sum(added.values()) + 800 * 10 <= volume.quota
    else:
        assert added[0] <= 500_000 and 200_000 < added[1] <= 250_000 >= added[2]


@pytest.mark.parametrize(
    ("uri", "known"),
    [
        ("databricks", (None, 1_000_000)),
        ("databricks://profile", (None, 1_000_000)),
        ("https://a.cloud.databricks.com", (None, 1_000_000)),
        ("azureml://region.api.azureml.ms/mlflow/v1.0/x", (50, None)),
        ("https://example.org/databricks", (None, None)),
    ],
)
def test_hosted_services_are_known_by_their_uri(uri, known):
    assert limits.limits_of(uri) == known


def written_under(known, store, monkeypatch):
    """Two writers in turn, of which the second has the first one's memory."""
    from mlflow import MlflowClient

    monkeypatch.setattr("trackmerge.backends.mlflow.writer.limits_of", lambda uri: known)
    address, memory = address_of(MlflowClient(store).create_run("0").info.run_id, store), b""
    ours = {Series(key, statistic): 1.0 for key in (UTILIZATION, POWER) for statistic in list(Statistic)[1:]}
    for half in range(2):
        writer = MlflowWriter(address, 1.0)
        writer.recall(memory) if memory else None
        for step in range(5 * half, 5 * half + 5):
            writer.write([SeriesRow(None, EPOCH + step, ours), row(step, EPOCH + step, {"loss": 1.0})])
        memory = writer.memory()
    (run,) = runs.read_mlflow(store)
    assert len(run.points.pop("loss")) == 10
    return run


def test_we_use_a_fifth_of_a_quota_of_points(store, monkeypatch):
    run = written_under(limits.Limits(points=500), store, monkeypatch)
    assert sum(map(len, run.points.values())) == 100


def test_few_names_go_to_a_few_summaries(store, monkeypatch):
    run = written_under(limits.Limits(names=50), store, monkeypatch)
    assert run.keys == {"system/gpu/utilization_percent/mean", "system/gpu/utilization_percent/min"}
