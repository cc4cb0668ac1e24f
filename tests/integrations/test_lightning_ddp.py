"""One job, under Lightning's own launcher, fits and tests on two ranks: first plain, then wrapped."""

import os

import pytest

import trackmerge
from tests.integrations.reading import assert_same_rows, read_csv, theirs
from tests.support import inside, runs


def program(_):
    import numpy as np
    import wandb

    from tests.integrations import lit

    stock = lit.pl.loggers
    for kind in ("plain", "wrapped"):
        os.makedirs(kind, exist_ok=True)
        loggers = [
            stock.TensorBoardLogger(kind, "board", version=0),
            stock.MLFlowLogger(prefix="p", log_model=True, artifact_location=os.path.abspath("artifacts")),
            stock.WandbLogger(save_dir=kind),
            stock.CSVLogger(kind, "csv", version=0),
            lit.Renaming(kind, "own", version=0),
        ]
        if kind == "wrapped":
            loggers = trackmerge.wrap(loggers, close_timeout=150)
        model, trainer = lit.Model(0.02), lit.trainer(loggers, devices=2, strategy="ddp")
        trainer.fit(model)
        loggers[2].log_image("picture", [np.zeros((2, 2, 3))], step=3)
        loggers[2].experiment.log({"direct": 1})
        loggers[3].log_metrics({"between": trainer.global_rank}, step=0)
        trainer.test(model, verbose=False)
        if trainer.is_global_zero:
            loggers[3].log_metrics({"alone": 7}, step=0)
            loggers[3].finalize("success")
        paths = [trainer.log_dir, trainer.checkpoint_callback.best_model_path]
        inside.tell(
            f"{kind}-{trainer.global_rank}", [lit.weights(model), [p.replace(kind, "") for p in paths]]
        )
        wandb.finish()


@pytest.fixture(scope="module")
def found(shared_job):
    shared_job.with_mlflow().run(program)
    both = {}
    for kind, mlflow in zip(("plain", "wrapped"), shared_job.mlflow_runs(), strict=True):
        folder = shared_job.folder / kind
        both[kind] = {
            "mlflow": mlflow,
            "wandb": runs.read_wandb(folder),
            "board": runs.read_tensorboard(folder / "board/version_0"),
            "csv": read_csv(folder / "csv/version_0/metrics.csv"),
            "own": read_csv(folder / "own/version_0/metrics.csv"),
        }
    return both


@pytest.fixture(params=["wandb", "board", "csv"])
def run(found, request):
    return found["wrapped"][request.param]


def test_weights_and_folders_are_as_without_wrap(found, shared_job):
    for rank in range(2):
        assert shared_job.hear(f"wrapped-{rank}") == shared_job.hear(f"plain-{rank}")
    files = [
        sorted(path.name for path in (shared_job.folder / kind).glob("*/version_0/*.yaml")) for kind in found
    ]
    assert files[0] == files[1] != []


@pytest.mark.parametrize("tracker", ["mlflow", "wandb", "board", "csv", "own"])
def test_original_keys_stay_at_their_steps(found, tracker):
    plain, wrapped = found["plain"][tracker], found["wrapped"][tracker]
    assert [key[-8:].lower() for key in theirs(wrapped) ^ theirs(plain)] == ["memory_1"]
    for key in theirs(plain) - {"trainer/global_step", "direct"}:
        assert sorted(step for step, _ in wrapped.history(key)) == sorted(
            step for step, _ in plain.history(key)
        )


def test_keys_named_for_each_rank_all_show(run):
    assert run.history("memory_0") == [(step, 10) for step in range(8)]
    assert run.history("memory_1") == [(step, 11) for step in range(8)]


def test_epoch_mean_is_exact_over_shards_of_six_and_five(run):
    assert run.history("val@1") == [(3, pytest.approx(3.0)), (7, pytest.approx(3.0))]
    assert run.values("ranks/val@1/rank_1") == [1, 1]
    assert run.values("test/dataloader_idx_0") == [pytest.approx(6.0)]


def test_first_loader_stays_exact_when_its_keys_have_no_index(run):
    assert (run.values("named"), run.values("named_sum")) == ([pytest.approx(6.0)], [66])


def test_step_is_a_plain_mean_and_epoch_a_weighted_one(run):
    assert (run.values("both_step"), run.values("both_epoch")) == ([0.5] * 8, [0.75] * 2)


def test_sum_min_and_max_merge_by_the_same_operation(run):
    assert [run.values(key) for key in ("sum", "min", "max")] == [[33, 33], [1, 1], [14, 14]]


def test_rank_zero_only_counts_from_rank_zero_alone(run):
    assert run.values("first") == [5, 5]
    assert "ranks/first/rank_1" not in run.keys


def test_reduced_values_are_left_alone(run):
    assert (run.values("synced"), run.values("metric")) == ([6, 6], [3, 3])
    assert not [key for key in run.keys if key.startswith(("ranks/synced", "ranks/metric", "ranks/epoch"))]


def test_maximum_within_subgroups_merges_to_the_maximum_of_all(run):
    assert run.values("peak") == [1]


def test_phases_are_timed_on_the_step_axis_of_the_loss(run):
    assert sorted(step for step, _ in run.history("ranks/time/forward_ms/rank_1")) == list(range(8))
    assert min(run.values("time/forward_ms")) >= 20


def test_padding_is_the_only_warning(found, shared_job):
    (message,) = shared_job.warnings()
    assert "pads 11 evaluation samples with 1 repeated" in message


def test_mlflow_keeps_prefix_parameters_model_and_status(found):
    plain, wrapped = found["plain"]["mlflow"], found["wrapped"]["mlflow"]
    assert wrapped.values("p-val1") == [pytest.approx(3.0)] * 2
    assert {"ranks/p-loss/rank_1", "system/process/memory_gib/rank_1"} <= wrapped.keys
    assert (wrapped.info.status, wrapped.data.params) == ("FINISHED", plain.data.params)
    models = [{file.path for file in run.client.list_artifacts(run.id)} for run in (plain, wrapped)]
    assert set() < models[0] <= models[1]


def test_wandb_keeps_one_run_its_axis_and_media(found):
    run = found["wrapped"]["wandb"]
    assert len(run.ids) == 1
    assert run.axes["*"] == run.axes["ranks/loss/rank_1"] == "trainer/global_step"
    assert [row["epoch"] for row in run.rows if "val@1" in row] == [0, 1]
    assert run.history("direct") == found["plain"]["wandb"].history("direct") == [(3, 1)]
    assert any(key.startswith("picture") for key in run.keys)


def test_subclass_gets_merged_values_through_its_own_log_metrics(found):
    assert found["wrapped"]["own"].values("RANKS/BOTH_STEP/RANK_1") == [1] * 8


def test_calls_between_and_after_stages_arrive(found):
    run = found["wrapped"]["csv"]
    assert (run.values("between"), run.values("alone")) == ([0.5], [7])


def test_wandb_has_the_rows_of_its_unwrapped_twin(found):
    assert_same_rows(found, {"memory_1"})
