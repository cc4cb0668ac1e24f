"""Lightning on two ranks, logged to MLflow in ./mlflow.db. Run it with `python`."""

import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from torch.utils.data import DataLoader, TensorDataset

import trackmerge


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch, index):
        loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, index):
        correct = self.layer(batch[0]).argmax(1) == batch[1]
        self.log("val/accuracy", correct.float().mean(), batch_size=len(correct))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def loader(count):
    points = torch.randn(count, 2)
    return DataLoader(TensorDataset(points, (points.sum(1) > 0).long()), batch_size=32)


if __name__ == "__main__":
    lightning.seed_everything(0)
    logger = trackmerge.wrap(MLFlowLogger(tracking_uri="sqlite:///mlflow.db"))
    accelerator = "gpu" if torch.cuda.device_count() >= 2 else "cpu"
    trainer = lightning.Trainer(
        logger=logger, accelerator=accelerator, devices=2, strategy="ddp", max_epochs=2, log_every_n_steps=5
    )
    trainer.fit(Classifier(), loader(640), loader(200))
