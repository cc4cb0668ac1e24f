"""Accelerate, logged to TensorBoard in ./logs. Run it with `torchrun --nproc-per-node 2`."""

import torch
from accelerate import Accelerator

import trackmerge

if __name__ == "__main__":
    accelerator = Accelerator(log_with="tensorboard", project_dir="logs", cpu=torch.cuda.device_count() < 2)
    trackmerge.wrap(accelerator)
    accelerator.init_trackers("regression")
    torch.manual_seed(accelerator.process_index)
    layer = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    for step in range(20):
        points = torch.randn(32, 2, device=accelerator.device)
        loss = (model(points) - points.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        accelerator.log({"train/loss": loss}, step=step)
    accelerator.end_training()
