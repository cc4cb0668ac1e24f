"""One small model under each kind of parallelism, eager or compiled, on NCCL and simulated cards."""

import datetime
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tests.cuda import cards

WIDTH, BATCH, BLOCKS = 16, 8, 2
# More than a launch queue holds, so a compiled rank that waits ends up blocked in Inductor's launcher.
KERNELS_WHEN_COMPILED = 1_100


class Plan:
    """What a block does in each phase. `planted` has a function for some phases, which is called once."""

    def __init__(self):
        self.seconds = {"forward": 0.004, "backward": 0.008}
        self.kernels = 0
        self.planted = {}

    def run(self, phase):
        self.planted.pop(phase, lambda: None)()
        cards.occupy(self.seconds[phase])
        cards.launch_as_inductor(self.kernels)


PLAN = Plan()


@torch.library.custom_op("simulated::work", mutates_args=())
def work(values: torch.Tensor, phase: str) -> torch.Tensor:
    """As an operator, it stays in a compiled graph."""
    PLAN.run(phase)
    return values.clone()


work.register_fake(lambda values, phase: torch.empty_like(values))
work.register_autograd(lambda _, gradient: (work(gradient, "backward"), None))


class Block(torch.nn.Module):
    def __init__(self, buffer=False):
        super().__init__()
        self.register_buffer("scale", torch.ones(1, device="cuda") if buffer else None)
        self.up, self.down = (torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(2))

    def forward(self, inputs):
        return self.down(work(self.up(inputs), "forward"))


class Training(NamedTuple):
    model: Any
    optimizer: Any
    step: Any
    stage: int | None = None


def join(timeout=600):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=timeout))
    return dist


def build(layout, compiled=False):
    PLAN.kernels = KERNELS_WHEN_COMPILED * compiled
    return LAYOUTS[layout](lambda module: torch.compile(module, backend="aot_eager") if compiled else module)


def _blocks():
    return torch.nn.Sequential(*(Block() for _ in range(BLOCKS)))


def _plain(model):
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(BATCH, WIDTH, device="cuda")

    def step():
        optimizer.zero_grad()
        (loss := model(inputs).sum()).backward()
        optimizer.step()
        return loss.detach()

    return Training(model, optimizer, step)


def _ddp(compile_):
    return _plain(compile_(torch.nn.parallel.DistributedDataParallel(_blocks())))


def _fsdp2(compile_):
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(*(fully_shard(compile_(block)) for block in _blocks()))
    return _plain(fully_shard(model))


def _tensor(compile_):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = _blocks(), dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return _plain(compile_(model))


def _pipeline(compile_):
    """One stage a rank, under 1F1B."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index, stages, model = dist.get_rank(), dist.get_world_size(), compile_(Block())
    example, batch = torch.ones(1, WIDTH, device="cuda"), torch.ones(stages, WIDTH, device="cuda")
    shapes = {
        "input_args": example.clone().requires_grad_(index > 0),
        "output_args": example.requires_grad_(),
    }
    stage = PipelineStage(model, index, stages, example.device, **shapes)
    schedule = Schedule1F1B(stage, stages, loss_fn=torch.nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        schedule.step(*[batch] * (index == 0), **({"target": batch} if index == stages - 1 else {}))
        optimizer.step()
        return torch.zeros((), device="cuda")

    return Training(model, optimizer, step, index)


LAYOUTS = {"ddp": _ddp, "fsdp2": _fsdp2, "tensor": _tensor, "pipeline": _pipeline}
