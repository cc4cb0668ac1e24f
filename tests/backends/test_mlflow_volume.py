"""What we add to an MLflow run stays within its allowance, and within a fifth of a known limit."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.support import runs
from tests.support.simulation import EPOCH, Simulation, row
from trackmerge import settings
from trackmerge.backends.mlflow import limits
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.model import keys
from trackmerge.model.manifest import Address, Volume
from trackmerge.model.records import Series, SeriesRow, Statistic
from trackmerge.probes import stat
from trackmerge.publish import thinner
from trackmerge.publish.feed import HUB, Feed
from trackmerge.publish.thinner import DAY, OFFER, Thinner, allowances

UTILIZATION, POWER = stat("gpu/utilization_percent"), stat("gpu/power_watts")


def sent(job, address):
    """What a sink gets of the job, after which its state is saved as a hub does at the end."""
    run, position = runs.Run(), 0
    feed = Feed(job.attempt.records, job.attempt, job.manifest, 0, address, HUB)
    while (page := feed.page(position)).end != position:
        position = page.end
        for each in map(keys.named, page.rows):
            for name, value in each.values.items():
                run.points[name].append((each.step, value, each.time))
    feed.settle(position, last=True)
    return run


def run_job(folder, monkeypatch, attempt=1, **given):
    """Two minutes of two ranks, with an allowance that lasts for the first 20 s."""
    monkeypatch.setattr(thinner, "_AT_START", 800)
    config = settings.load(given)
    address = Address("mlflow", "MLflow", "run", volume=Volume.of(config))
    job = Simulation(
        folder, 2, sinks=[address], attempt=attempt, now=200.0 * (attempt - 1), chosen=config.chosen
    )
    for step in range(120):
        for rank in job.ranks:
            spike = (step, rank.number) == (77, 1)
            rank.log({"loss": 1000 if spike else math.nan if step == 90 else step % 5}, step)
            rank.sample({UTILIZATION: 0 if spike else 90 + step % 3, POWER: 300 + step % 7})
        job.advance(1)
    return job.close(), sent(job, address)


def test_past_the_allowance_spikes_and_the_gpus_windows_stay(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "trackmerge")
    whole, thinned = run_job(tmp_path, monkeypatch)
    assert len(whole.history("ranks/loss/rank_1")) == len(thinned.history("loss")) == 120
    assert thinned.history("ranks/loss/rank_1")[:15] == whole.history("ranks/loss/rank_1")[:15]
    assert len(thinned.history("ranks/loss/rank_1")) < 60 > len(thinned.history("rate/steps_per_second"))
    assert (77, 1000) in thinned.history("ranks/loss/rank_1") and (77, 1) in thinned.history(
        "ranks/loss/max_rank"
    )
    assert math.isnan(dict(thinned.history("ranks/loss/rank_0"))[90])
    name = "gpu/utilization_percent/rank_1"
    assert 0 in thinned.values(name)
    assert {time // 30 for time in thinned.times(name)} == {time // 30 for time in whole.times(name)}
    assert caplog.text.count("TRACKMERGE_MAX_VALUES_PER_MINUTE of 30000 or more lifts this") == 1


def test_a_chosen_sample_interval_keeps_every_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKMERGE_SAMPLE_INTERVAL", "1s")
    whole, thinned = run_job(tmp_path, monkeypatch)
    assert thinned.history("gpu/power_watts/rank_0") == whole.history("gpu/power_watts/rank_0")
    assert len(thinned.history("ranks/loss/rank_0")) < 120


def test_a_chosen_budget_lifts_the_allowance_even_if_it_is_the_default(tmp_path, monkeypatch):
    whole, thinned = run_job(tmp_path, monkeypatch, max_values_per_minute=30_000)
    assert str(sorted(thinned.points.items())) == str(sorted(whole.points.items()))


def test_a_resumed_run_gets_no_new_allowance(tmp_path, monkeypatch):
    first, second = (
        run_job(tmp_path, monkeypatch, attempt)[1].history("ranks/loss/rank_0") for attempt in (1, 2)
    )
    assert [step for step, _ in first[:15]] == list(range(15))
    assert 0 < len(second) < len(first) - 10


def added_by_day(config, volume, days, every=60, series=400):
    """Noisy samples, `series` of them in each interval. A record holds those of `every` seconds."""
    thinners = [Thinner(allowance, allowance.burst) for allowance in allowances(config, volume)]
    moments, dice, added = (
        np.arange(0, every, max(config.sample_interval, every / 6)),
        np.random.default_rng(0),
        Counter(),
    )
    for now in range(0, int(days * DAY), every):
        offers = np.zeros(series * len(moments), OFFER)
        offers["series"], offers["time"] = (
            np.tile(range(series), len(moments)),
            EPOCH + now + moments.repeat(series),
        )
        offers["value"], offers["cost"], offers["sampled"] = dice.lognormal(size=len(offers)), 1, True
        offers["vital"] = offers["series"] < 24
        for each in thinners:
            offers = offers[each.keep(offers)]
        added[int(now // DAY)] += len(offers)
    return added


def test_a_long_run_stays_within_the_daily_allowance_and_uses_most_of_it():
    added = added_by_day(settings.load({}), Volume(), 2)
    assert added[0] <= 500_000 and 200_000 < added[1] <= 250_000


def test_a_long_run_stays_within_its_quota_and_never_goes_silent():
    added = added_by_day(settings.load({}), Volume(daily=False, quota=200_000), 30, every=3_600)
    assert all(added[day] for day in range(5)) and added.total() <= 200_000


@pytest.mark.parametrize("given", [{"max_values_per_minute": 1_000}, {"sample_interval": "10s"}])
def test_a_setting_that_asks_for_less_does_not_lift_the_allowance(given):
    config = settings.load(given)
    assert Volume.of(config) == Volume()
    assert added_by_day(config, Volume.of(config), 1)[0] <= 500_000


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
    assert limits.limits_of(uri)[:2] == known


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


def test_azure_has_small_batches_and_databricks_a_limit_for_each_model():
    found = [
        limits.limits_of(uri) for uri in ("azureml://region.example/mlflow", "databricks", "http://127.0.0.1")
    ]
    assert [(each.batch, each.model_values) for each in found] == [(250, None), (1_000, 1_000), (1_000, None)]
