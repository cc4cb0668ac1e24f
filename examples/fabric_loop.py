"""Fabric on two ranks, logged to TensorBoard in ./logs. Run it with `python`."""

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger

import trackmerge

if __name__ == "__main__":
    logger = trackmerge.wrap(TensorBoardLogger("logs"))
    fabric = Fabric(accelerator="gpu" if torch.cuda.device_count() >= 2 else "cpu", devices=2, loggers=logger)
    fabric.launch()
    fabric.seed_everything(fabric.global_rank)
    layer = torch.nn.Linear(2, 1)
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    for step in range(20):
        points = torch.randn(32, 2, device=fabric.device)
        loss = (model(points) - points.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        fabric.log("train/loss", loss, step=step)
    logger.finalize("success")
