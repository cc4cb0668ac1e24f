"""`pytorch_lightning` under ddp_spawn and ddp_fork, where each stage has new processes and a copy of the logger."""

import os

import pytest

import trackmerge
from tests.integrations.reading import read_csv


def program(_):
    import wandb

    from tests.integrations import lit

    os.mkdir("elsewhere")
    stock = lit.pl.loggers
    loggers = trackmerge.wrap(
        [stock.MLFlowLogger(), stock.WandbLogger(save_dir="elsewhere")], close_timeout=150
    )
    model, trainer = lit.Model(), lit.trainer(loggers, devices=2, strategy="ddp_spawn", max_epochs=1)
    loggers[1].tracker.log({"before": 1}, step=0)
    trainer.fit(model)
    trainer.test(model, verbose=False)
    wandb.finish()
    forked = trackmerge.wrap(stock.CSVLogger(".", "forked", version=0))
    forked.log_metrics({"before": 1}, step=0)
    trainer = lit.trainer(forked, devices=2, strategy="ddp_fork", max_epochs=1)
    forked.log_metrics({"before": 2}, step=1)
    forked.save()
    trainer.fit(lit.Model())


@pytest.mark.timeout(600)  # Five processes import Lightning, MLflow and W&B.
def test_fit_and_test_share_one_run(job):
    job.wait(job.with_mlflow().start(program, env={"LIGHTNING_PACKAGE": "pytorch_lightning"}), timeout=500)
    mlflow, wandb = job.mlflow(), job.wandb()
    assert (wandb.values("before"), mlflow.info.status, len(wandb.ids)) == ([1], "FINISHED", 1)
    assert mlflow.values("val1") == wandb.values("val@1") == [pytest.approx(3.0)]
    for run in (mlflow, wandb):
        assert run.history("memory_1") == [(step, 11) for step in range(4)]
        assert run.values("test/dataloader_idx_0") == [pytest.approx(6.0)]
    forked = read_csv(job.folder / "forked/version_0/metrics.csv")
    assert (forked.values("before"), forked.values("memory_1")) == ([1, 2], [11] * 4)
    assert [line for line in job.warnings() if "pads" not in line] == []
