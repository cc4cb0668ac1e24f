"""Under Lightning, the user's W&B run is as it would be, and advice to the user is safe."""

import json
import os
import sys

import pytest

import trackmerge
from tests.integrations.reading import read_csv
from tests.integrations.starting import run_forked
from tests.support import runs
from tests.support.jobs import ROOT


def program(rank):
    import torch
    import wandb

    from tests.integrations import lit

    class Model(lit.Model):
        def training_step(self, batch, index):
            loss = self.layer(batch[:, None]).square().mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            pass

        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                self.log("v", float(self.current_epoch), rank_zero_only=True)

        def on_validation_end(self):
            self.logger.experiment.log({"sample": f"text {self.current_epoch}"}, commit=False)

        def on_train_epoch_end(self):
            self.log("own", float(self.global_rank))
            self.log("unwatched", float(self.global_rank))
            self.log("agreed", trackmerge.reduce(float(self.global_rank)))
            self.log("synced", float(self.global_rank), sync_dist=True)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "own"}}

    hooks = lit.pl.callbacks
    for kind in ("plain", "wrapped"):
        os.makedirs(kind, exist_ok=True)
        logger = lit.pl.loggers.WandbLogger(save_dir=kind)
        logger = (
            trackmerge.wrap(logger, flush_interval=0.1, close_timeout=120) if kind == "wrapped" else logger
        )
        callbacks = [hooks.EarlyStopping("agreed", patience=9), hooks.ModelCheckpoint(kind, monitor="synced")]
        options = {"max_epochs": 3, "num_sanity_val_steps": 0, "callbacks": callbacks}
        lit.trainer(logger, devices=2, strategy="ddp", **options).fit(Model())
        logger.log_metrics({"afterwards": 1})
        logger.experiment.log({"direct": 1})
        logger.finalize("success")
        wandb.finish()


@pytest.fixture(scope="module")
def both(shared_job):
    run_forked(shared_job, "lightning,wandb", program)
    return [runs.read_wandb(shared_job.folder / kind) for kind in ("plain", "wrapped")]


def test_uncommitted_values_and_calls_without_a_step_land_as_without_wrap(both):
    plain, wrapped = both
    assert len(wrapped.history("sample")) == 3
    for key in ("sample", "afterwards", "direct"):
        assert wrapped.history(key) == plain.history(key) != []


def test_a_key_of_rank_zero_alone_keeps_its_epoch(both):
    for run in both:
        assert [(row["epoch"], row["v"]) for row in run.rows if "v" in row] == [(0, 0), (1, 1), (2, 2)]


def test_only_a_monitored_key_that_differs_between_ranks_gives_a_warning(both, shared_job):
    (warning,) = shared_job.warnings()
    assert "ReduceLROnPlateau monitors 'own'" in warning and "sync_dist=True" in warning


def test_the_way_in_from_lightning_cli(job):
    pytest.importorskip("jsonargparse")
    example = ROOT / "examples/lightning_cli.py"
    assert f"(../examples/{example.name})" in (ROOT / "docs/lightning.md").read_text()
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": ".", "version": 0}}
    flags = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.max_steps=4"]
    flags += ["--trainer.log_every_n_steps=1", f"--trainer.logger={json.dumps(logger)}"]
    job.wait([job.spawn([sys.executable, example, "fit", *flags])])
    run = read_csv(job.folder / "lightning_logs/version_0/metrics.csv")
    assert len(run.history("ranks/loss/rank_1")) == len(run.history("time/forward_ms")) == 4
    assert (job.folder / "lightning_logs/version_0/config.yaml").exists()
