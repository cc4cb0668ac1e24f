"""MLflow's stores, and its rules for names."""

import math

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import trackmerge
from tests.support import inside, runs
from tests.support.simulation import row
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.names import Names, legal_name
from trackmerge.backends.mlflow.writer import MlflowWriter

ODD_KEYS = ["acc@5", "acc#5", "acc_5", "/lead", "trail/", "a//b", "..", "x" * 1000, "x" * 999, "é" * 240, ""]


def test_file_store_keeps_keys_that_are_prefixes_of_each_other(job):
    def program(rank, odd):
        with trackmerge.wrap(inside.open_mlflow) as tracker:
            tracker.log({"loss": 1 + 2 * rank, "loss/aux": 5, "note": "text"}, step=0)
            tracker.log({"note": "more"})
            tracker.log({key: 100 + index for index, key in enumerate(odd)}, step=0)

    uri = job.env["MLFLOW_TRACKING_URI"] = f"file://{job.folder}/store"
    job.run(program, 2, env={"MLFLOW_ALLOW_FILE_STORE": "true"}, odd=ODD_KEYS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        (run,) = runs.read_mlflow(uri)
    assert [run.values(key) for key in ("loss", "ranks/loss/rank_0", "ranks/loss/rank_1")] == [[2], [1], [3]]
    assert [run.values(key) for key in run.keys if key.startswith("loss-")] == [[5]]
    merged = [run.values(key) for key in run.keys if not key.startswith(("ranks/", "system/", "loss"))]
    assert sorted(merged) == [[100 + index] for index in range(len(ODD_KEYS))]
    assert [path.read_text() for path in sorted(job.folder.glob("store/*/*/artifacts/text/note/*"))] == [
        "text",
        "more",
    ]
    assert job.warnings() == []


def test_a_batch_that_is_sent_again_is_stored_once(store):
    from mlflow import MlflowClient

    writer = MlflowWriter(address_of(MlflowClient(store).create_run("0").info.run_id, store), 1.0)
    rows = [row(3, 100.0, {"one": 1.0, "nan": math.nan, "inf": math.inf})]
    rows += [row(4, 101.0 + index, {"same": value}) for index, value in enumerate([1.0, math.nan, math.inf])]
    for _ in range(2):
        writer.write(rows)
    (run,) = runs.read_mlflow(store)
    assert {key: [step for step, _ in run.history(key)] for key in run.keys} == {
        **{key: [3] for key in ("one", "nan", "inf")},
        "same": [4, 4, 4],
    }
    assert math.isnan(run.values("nan")[0]) and run.values("inf")[0] > 1e308


def test_end_run_before_close_loses_nothing_and_its_status_stands(job):
    def program(rank):
        import mlflow
        import numpy as np

        given = trackmerge.wrap(inside.open_mlflow())
        given.log({"given": 1}, step=np.int64(2))
        given.close()
        inside.tell("still-open", mlflow.get_run(mlflow.active_run().info.run_id).info.status)
        mlflow.end_run()
        with trackmerge.wrap(inside.open_mlflow, flush_interval=600) as tracker:
            tracker.log({"loss": 1})
            mlflow.end_run("FAILED")

    job.with_mlflow().run(program)
    first, second = job.mlflow_runs()
    assert job.hear("still-open") == "RUNNING"
    assert first.history("given") == [(2, 1)] and type(first.history("given")[0][0]) is int
    assert (second.history("loss"), second.info.status) == ([(0, 1)], "FAILED")


def test_a_run_that_mlflow_has_started_by_itself_is_taken_over(job):
    def program(rank):
        import mlflow

        with trackmerge.wrap(lambda: mlflow.start_run(run_name="mine", tags={"a": "b"})) as tracker:
            mlflow.log_param("size", 3)
            tracker.log({"loss": 1})
        with trackmerge.wrap(lambda: mlflow.active_run() and inside.FileSink()) as tracker:
            mlflow.log_param("not", "wrapped")
            tracker.log({"loss": 2})
            mlflow.log_param("still", "active")
            mlflow.end_run()
        with trackmerge.wrap(lambda: (mlflow.set_experiment("other"), mlflow.start_run())[1]) as tracker:
            mlflow.log_param("size", 4)
            tracker.log({"loss": 3})

    job.with_mlflow().run(program)
    taken, theirs, stray, elsewhere = job.mlflow_runs()
    assert (taken.data.params, taken.values("loss"), taken.data.tags["a"]) == ({"size": "3"}, [1], "b")
    assert (theirs.data.params, theirs.keys) == ({"not": "wrapped", "still": "active"}, set())
    assert job.sink().values("loss") == [2]
    assert (elsewhere.data.params, elsewhere.values("loss")) == ({"size": "4"}, [3])
    assert {run.info.status for run in (taken, theirs, stray, elsewhere)} == {"FINISHED"}
    assert [stray.id in line for line in job.warnings()] == [True]


@seed(2026)
@settings(deadline=None, database=None)
@given(st.sets(st.text("a/.@_: é\n", max_size=6) | st.text("ab/@", min_size=240, max_size=300), max_size=12))
def test_every_key_gets_a_legal_name_of_its_own(keys):
    from mlflow.utils.validation import _validate_metric

    keys |= {legal_name(key) for key in keys}
    for files in (False, True):
        names = Names(files=files)
        mapped = {names[key] for key in sorted(keys)}
        assert len(mapped) == len(keys)
        for name in mapped:
            _validate_metric(name, 1.0, 0, 0)
            assert not (files and any(other.startswith(f"{name}/") for other in mapped))


def test_legal_names_stay_and_others_stay_readable():
    assert [legal_name(key) for key in ("train/loss", "top-5 acc.", "größe")] == [
        "train/loss",
        "top-5 acc.",
        "größe",
    ]
    assert legal_name("ranks/acc@5/rank_0") == f"ranks/{legal_name('acc@5')}/rank_0"
    assert legal_name("acc@5").startswith("acc_5-")
