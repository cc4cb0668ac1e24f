"""A model and callbacks for the Lightning jobs, from the package that LIGHTNING_PACKAGE names."""

import importlib
import os
import time

import torch
import torchmetrics
from torch.utils.data import DataLoader

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))
SCORES = [10.0, *[1.0] * 9, 14.0]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Model(pl.LightningModule):
    def __init__(self, pause=0.0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(1, 1)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, index):
        time.sleep(self.hparams.pause)
        loss = self.layer(batch[:, None]).square().mean()
        self.log("loss", loss)
        self.log(
            "both", float(self.global_rank), on_step=True, on_epoch=True, batch_size=1 + 2 * self.global_rank
        )
        return loss

    def validation_step(self, batch, index):
        size, rank = len(batch), float(self.global_rank)
        self.log("val@1", batch.mean(), batch_size=size)
        for op in ("sum", "min", "max"):
            self.log(op, getattr(batch, op)(), reduce_fx=op, batch_size=size)
        self.log("first", rank + 5, rank_zero_only=True, batch_size=size)
        self.log("synced", rank + 1, sync_dist=True, reduce_fx="sum", batch_size=size)
        self.mean.update(batch)
        self.log("metric", self.mean)

    def test_step(self, batch, index, dataloader_idx):
        self.log("test", batch.mean(), batch_size=len(batch))
        if dataloader_idx == 0:
            self.log("named", batch.mean(), batch_size=len(batch), add_dataloader_idx=False)
            self.log("named_sum", batch.sum(), reduce_fx="sum", add_dataloader_idx=False)
        else:
            self.log("other", 1.0, batch_size=1, add_dataloader_idx=False)

    def on_test_epoch_end(self):
        if (size := self.trainer.world_size) > 1:
            alone = [torch.distributed.new_group([rank]) for rank in range(size)][self.global_rank]
            self.log("peak", float(self.global_rank), reduce_fx="max", sync_dist=True, sync_dist_group=alone)

    def on_test_batch_end(self, *_, **__):
        self.log("batches", 1.0, reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return self._shard(torch.linspace(0, 1, 8 * self.trainer.world_size), 2)

    def val_dataloader(self):
        return self._shard(torch.tensor(SCORES), 4)

    def test_dataloader(self):
        scores = torch.tensor(SCORES)
        sampler = torch.utils.data.DistributedSampler(
            scores, self.trainer.world_size, self.global_rank, False
        )
        return [self._shard(scores * 2, 4), DataLoader(scores, 4, sampler=sampler)]

    def _shard(self, data, size):
        return DataLoader(data[self.global_rank :: self.trainer.world_size], size)


class KeyForEachRank(pl.Callback):
    def on_train_batch_end(self, trainer, model, *_):
        model.log_dict({f"memory_{trainer.global_rank}": 10.0 + trainer.global_rank})


class Renaming(pl.loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        super().log_metrics({key.upper(): value for key, value in metrics.items()}, step)


def trainer(logger, **options):
    options = {"max_epochs": 2, "log_every_n_steps": 1, "callbacks": [KeyForEachRank()], **QUIET, **options}
    return pl.Trainer(logger=logger, use_distributed_sampler=False, **options)


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]
