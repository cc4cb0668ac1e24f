"""The `runs` layout in a real MLflow store."""

import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner

import trackmerge
from tests.support import inside
from tests.support.journals import STARTED, Journal
from tests.support.runs import family, read_mlflow
from tests.support.simulation import any_sink
from trackmerge.backends import registry
from trackmerge.backends.mlflow import writer
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.limits import Limits
from trackmerge.cli import main
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.records import PART_SHIFT, Key, Op, Scope
from trackmerge.probes import stat
from trackmerge.publish.router import Router

HOST = Key("host/cpu_percent", Scope.NODE_SAMPLE)


def program(rank, steps, fails):
    with trackmerge.wrap(inside.open_mlflow, layout="runs", sample_interval="100ms") as tracker:
        for step in steps:
            with tracker.timed("work"):
                time.sleep(0.15)
            tracker.log({"loss": step + rank}, step=step)
        if rank == 0:
            mlflow, run = sys.modules["mlflow"], tracker.target.info.run_id
            tracker.flush()
            query = f"tags.mlflow.parentRunId = '{run}' and attributes.status = 'RUNNING'"
            inside.until(lambda: len(mlflow.search_runs(filter_string=query, output_format="list")) == 3)
            assert mlflow.active_run().info.run_id == run
            inside.tell("seen")
        inside.hear("seen")
        if fails and rank == 0:
            raise KeyError


def test_children_hold_each_ranks_values_and_end_and_resume_with_their_parent(job):
    job.with_mlflow().run(program, 2, steps=[0, 1, 2], fails=True, check=False)
    first = job.mlflow_runs()
    assert [run.info.status for run in first] == ["FAILED"] * 4, job.output()
    (job.folder / "seen.told").unlink()
    job.run(program, 2, steps=[3, 4], fails=False, env={"MLFLOW_RUN_ID": family(first)[0].id})
    runs = job.mlflow_runs()
    parent, children = family(runs)
    assert [(run.id, run.info.status) for run in runs] == [(run.id, "FINISHED") for run in first]
    assert runs[-1] is parent, "a search for the latest run finds the user's"
    assert {key for key in parent.keys if not key.startswith(("health/", "trackmerge/"))} == {"loss"}
    assert parent.history("loss") == [(step, step + 0.5) for step in range(5)]
    for rank in range(2):
        child = children[f"rank {rank}"]
        assert child.history("loss") == [(step, step + rank) for step in range(5)]
        assert {"time/work_ms", "system/process/memory_gib"} <= child.keys
        assert not [key for key in child.keys if "rank" in key or "host" in key]
    together = children["all ranks"].keys
    assert {"ranks/loss/max", "time/work_ms", "system/host/cpu_percent/node_0"} <= together
    assert not [key for key in together if "/rank_" in key]


class Store:
    """Journals whose rows no hub has sent, and `trackmerge sync`."""

    def __init__(self, uri, folder):
        from mlflow import MlflowClient

        self.uri, self.folder, self.client = uri, folder, MlflowClient(uri)

    def journal(self, ranks, **settings):
        self.run = self.client.create_run("0", int(STARTED * 1000)).info.run_id
        address = address_of(self.run, self.uri)
        address.layout, address.owned, address.name = "runs", True, "my run"
        return Journal(self.folder, ranks, sinks=[address], layout="runs", **settings)

    def sync(self, *options):
        result = CliRunner().invoke(main, ["sync", str(self.folder), *options])
        assert result.exit_code == 0, result.output
        return family(read_mlflow(self.uri))


@pytest.fixture
def mlflow(store, tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow.get_tracking_uri", lambda: store)
    for name in ("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "MLFLOW_HTTP_REQUEST_TIMEOUT"):
        monkeypatch.setenv(name, "30")  # The command sets them for its whole process.
    return Store(store, tmp_path / "run")


def test_sync_fills_and_ends_the_children_which_obey_per_rank(mlflow):
    journal = mlflow.journal(2, per_rank=("loss", "gpu/*")).log("loss", [[1, 3]]).log("other", [[1, 3]])
    journal.log(stat("gpu/power_watts"), [[5, 6, 7]], members=[0, 1 | 1 << PART_SHIFT, 1 | 2 << PART_SHIFT])
    journal.find(Finding("stall", 1, STARTED, 0, "Stalled", "rank 1 has stalled.")).close()
    mlflow.sync()
    parent, children = mlflow.sync()
    assert parent.keys == {"loss", "other", "health/stalled_rank"}
    assert "trackmerge.stall.rank_1" in parent.data.tags
    assert children["rank 0"].data.metrics == {"loss": 1, "system/gpu/power_watts": 5}
    assert children["rank 1"].data.metrics == {
        "loss": 3,
        "system/gpu/power_watts/gpu_0": 6,
        "system/gpu/power_watts/gpu_1": 7,
    }
    assert children["all ranks"].history("ranks/other/max") == [(0, 3)]
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}


def test_a_job_of_more_than_16_ranks_has_one_child_with_the_usual_keys(mlflow):
    mlflow.journal(17).log("loss", [range(17)]).close()
    parent, children = mlflow.sync()
    assert (parent.keys, list(children)) == ({"loss"}, ["all ranks"])
    assert children["all ranks"].values("ranks/loss/rank_16") == [16]


def test_sync_delivers_an_earlier_attempt_that_had_more_ranks(mlflow):
    first = mlflow.journal(32).log("loss", [[1, 3]], members=[0, 31])
    Journal(first.close(), 2, attempt=2, sinks=first.manifest.sinks).log("loss", [2], [1]).close()
    _, children = mlflow.sync()
    assert (children["rank 0"].values("loss"), children["all ranks"].values("ranks/loss/rank_31")) == (
        [1, 2],
        [3],
    )


@pytest.mark.parametrize(("chosen", "count"), [(None, 3), ("keys", 0)])
def test_a_copy_has_the_jobs_layout_and_name_unless_a_layout_is_chosen(mlflow, monkeypatch, chosen, count):
    mlflow.journal(2).log("loss", [[1, 3]]).close()
    mlflow.client.delete_run(mlflow.run)
    monkeypatch.setenv("TRACKMERGE_LAYOUT", chosen or "")
    mlflow.sync("--to", "mlflow")
    monkeypatch.setenv("TRACKMERGE_LAYOUT", "runs")
    parent, children = mlflow.sync("--to", "mlflow")
    assert (parent.info.run_name, parent.values("loss"), len(children)) == ("my run", [2], count)
    assert (parent.values("ranks/loss/rank_1") if chosen else children["rank 1"].values("loss")) == [3]
    assert {run.info.status for run in (parent, *children.values())} == {"FINISHED"}


def test_lost_answers_make_no_second_child_and_no_run_gets_a_value_twice(mlflow, monkeypatch):
    mlflow.journal(2).log("loss", [[1, 3], [2, 4]]).close()
    kind, sent, faults = type(mlflow.client), [], ["create", "create", "rank 1"]
    create, log = kind.create_run, kind.log_batch

    def create_and_lose_the_answer(client, *arguments):
        run = create(client, *arguments)
        if "create" in faults:
            raise ConnectionError(faults.pop(0))
        return run

    def log_but_fail_once(client, run, metrics, **options):
        if client.get_run(run).info.run_name.partition(" of ")[0] in faults:
            raise ConnectionError(faults.pop())
        sent.extend((run, metric.key, metric.step) for metric in metrics)
        log(client, run, metrics, **options)

    monkeypatch.setattr(kind, "create_run", create_and_lose_the_answer)
    monkeypatch.setattr(kind, "log_batch", log_but_fail_once)
    _, children = mlflow.sync()
    assert not faults and len(sent) == len(set(sent))
    assert [children[f"rank {rank}"].values("loss") for rank in range(2)] == [[1, 2], [3, 4]]


def test_a_deleted_child_does_not_hold_up_the_other_runs(mlflow, caplog):
    journal = mlflow.journal(2).log("loss", [[1, 3]]).log("loss", [[2, 4]], [1])
    journal.close()
    sink = registry.writer_for(journal.manifest.sinks[0], journal.manifest, live=True)
    first, second = map(Router(journal.manifest, any_sink()).rows, journal.attempt.records())
    sink.write(first)
    mlflow.client.delete_run(family(read_mlflow(mlflow.uri))[1]["rank 0"].id)
    sink.write(second)
    parent, children = family(read_mlflow(mlflow.uri))
    assert (parent.values("loss"), children["rank 1"].values("loss")) == ([2, 3], [3, 4])
    assert sink.take_refused() == 1 and caplog.text.count("refuses a child run") == 1


def test_runs_is_the_default_on_azure_only():
    def layout(uri, **settings):
        address = address_of("run", uri)
        return registry.backend_of(address).layout(address, Config(**settings, chosen=tuple(settings)))

    azure = "azureml://region.example/mlflow/v1.0"
    assert [layout(azure), layout(azure, layout="keys"), layout("databricks")] == ["runs", "keys", "keys"]


def test_under_a_limit_of_50_names_samples_leave_room_for_the_loss_and_the_phases(mlflow, monkeypatch):
    monkeypatch.setattr(writer, "limits_of", lambda uri: Limits(names=50))
    journal, pair = mlflow.journal(2).log(HOST, [1]), np.ones((1, 2))
    for name in (*(f"gpu/stat_{number}" for number in range(60)), "gpu/utilization_percent"):
        journal.log(stat(name), pair)
    journal.log("loss", pair).log(Key("tokens", op=Op.SUM), pair).log(keys.phase_key("data"), pair).close()
    _, children = mlflow.sync()
    assert max(len(child.keys) for child in children.values()) <= 50
    assert {"loss", "tokens", "time/data_ms", "system/gpu/utilization_percent"} <= children["rank 1"].keys
    assert {"time/data_ms", "system/gpu/utilization_percent/min"} <= children["all ranks"].keys


@pytest.mark.parametrize("layout", ["keys", "runs", "beside"])
def test_after_sync_the_users_own_run_has_the_figures_the_links_and_the_findings(mlflow, layout):
    run = mlflow.client.create_run("0", int(STARTED * 1000)).info.run_id
    address = address_of(run, mlflow.uri)
    address.layout = layout
    journal = Journal(mlflow.folder, 2, sinks=[address]).log(keys.phase_key("step"), np.full((20, 2), 1000))
    journal.find(Finding("crash", 1, STARTED, 0, "Rank 1 failed", "rank 1 raised first.")).close()
    mlflow.sync()
    parent, _ = mlflow.sync()
    assert parent.values("trackmerge/step_ms") == [1000] and len(parent.values("trackmerge/goodput")) == 1
    assert parent.data.tags["trackmerge.crash.rank_1"] == "Rank 1 failed: rank 1 raised first."
    assert "Charts of all ranks" in parent.data.tags["mlflow.note.content"]
    assert mlflow.client.list_artifacts(run, "trackmerge")[0].path == "trackmerge/report.html"
