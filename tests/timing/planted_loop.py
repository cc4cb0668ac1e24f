"""The training loops of `tests.timing.planted`. It takes a list of plans, and forks the ranks of each in turn."""

import collections
import contextlib
import copy
import json
import os
import sys
import time

import lightning
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import trackmerge
import trackmerge.integrations.lightning.logger
from tests.integrations.starting import fork_ranks
from tests.support import inside

PLAN, SPENT, CLOCK = {}, collections.Counter(), {}
VALIDATION_BATCHES = 4


def spend(part, seconds, spins=False):
    began = time.perf_counter()
    CLOCK.setdefault("first", began)
    while spins and time.perf_counter() < began + seconds:
        pass
    time.sleep(max(began + seconds - time.perf_counter(), 0))
    SPENT[part] += time.perf_counter() - began


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, part):
        self.count, self.part = count, part

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        spend(self.part, PLAN["load"])
        return torch.ones(4)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

    def forward(self, inputs):
        hidden = self.inner(inputs)
        if hidden.requires_grad:
            spend("compute", PLAN["forward"] + PLAN["late_rank"] * dist.get_rank())
            hidden.register_hook(lambda _: spend("compute", PLAN["backward"]))
        else:
            spend("evaluation", PLAN["evaluation"])
        return self.outer(hidden).square().mean()


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4).requires_grad_(False)

    def forward(self, inputs):
        spend("compute", PLAN["encoder"])
        return self.layer(inputs)


class Optimizer(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        spend("compute", PLAN["optimizer"])
        return loss


class Large:
    """It is slow to save."""

    def __reduce__(self):
        spend("checkpoint", PLAN["checkpoint"])
        return int, ()


def get_batch(part="get_batch"):
    spend(part, PLAN["get_batch"], PLAN["spins"])


def write_notes():
    spend("write_notes", PLAN["write_notes"], PLAN["spins"])


def evaluated(net):
    return {"model": lambda: net, "copy": lambda: copy.deepcopy(net)}.get(
        PLAN["evaluated"], lambda: torch.optim.swa_utils.AveragedModel(net)
    )()


@torch.no_grad()
def evaluate(net):
    model = evaluated(net).eval()
    for batch in DataLoader(Samples(VALIDATION_BATCHES, "evaluation")):
        model(batch)
    net.train()


def plain(rank):
    models = [DistributedDataParallel(Net()) for _ in range(PLAN["models"])]
    optimizers, encoder = [Optimizer(model.parameters(), lr=0.01) for model in models], Encoder().eval()
    dist.barrier()
    CLOCK["wrapped"] = time.perf_counter()
    with trackmerge.wrap(None) as tracker:
        for model in models:
            tracker.instrument(model)
        dist.barrier()
        batches = iter(DataLoader(Samples(10**6, "data")))
        ahead = next(batches) if PLAN["prefetch"] else None
        for step in range(PLAN["steps"]):
            for left in reversed(range(PLAN["accumulation"])):
                batch = ahead if PLAN["prefetch"] else next(batches)
                if PLAN["encoder"]:
                    with torch.no_grad():
                        batch = encoder(batch)
                for model, optimizer in zip(models, optimizers, strict=True):
                    with model.no_sync() if left else contextlib.nullcontext():
                        loss = model(batch)
                        if model is models[0]:
                            get_batch()
                            ahead = next(batches) if PLAN["prefetch"] else None
                        loss.backward()
                    if not left:
                        optimizer.step()
                        optimizer.zero_grad()
            tracker.log({"loss": loss}, step)
            write_notes()
            if step % PLAN["every"] == PLAN["every"] - 2:
                if PLAN["evaluation"] and rank < PLAN["evaluators"]:
                    evaluate(models[0].module)
                if PLAN["checkpoint"] and rank < PLAN["savers"]:
                    torch.save([models[0].state_dict(), Large()], f"saved-{rank}.pt")
                if PLAN["seed"] % 3 == 0:
                    dist.barrier()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.nets, self.encoder = torch.nn.ModuleList(Net() for _ in range(PLAN["models"])), Encoder()
        self.automatic_optimization = PLAN["style"] == "automatic"

    def on_train_start(self):
        dist.barrier()

    def on_train_batch_start(self, batch, index):
        get_batch()

    def training_step(self, batch, index):
        if PLAN["encoder"]:
            with torch.no_grad():
                batch = self.encoder(batch)
        if self.automatic_optimization:
            self.log("loss", loss := self.nets[0](batch))
            return loss
        self.manual_backward(loss := sum(net(batch) for net in self.nets))
        self.log("loss", loss)
        if (index + 1) % PLAN["accumulation"] == 0:
            for optimizer in self.optimizers() if PLAN["models"] > 1 else [self.optimizers()]:
                optimizer.step()
                optimizer.zero_grad()
        return None

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % PLAN["accumulation"] == 0:
            write_notes()

    def validation_step(self, batch):
        evaluated(self.nets[0])(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["large"] = Large()

    def configure_optimizers(self):
        return [Optimizer(net.parameters(), lr=0.01) for net in self.nets]


def under_lightning(rank):
    dist.barrier()
    CLOCK["wrapped"] = time.perf_counter()
    batches = PLAN["every"] * PLAN["accumulation"]
    trainer = lightning.Trainer(
        logger=trackmerge.wrap(lightning.pytorch.loggers.CSVLogger("logs")),
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        accumulate_grad_batches=PLAN["accumulation"] if PLAN["style"] == "automatic" else 1,
        limit_val_batches=VALIDATION_BATCHES * bool(PLAN["evaluation"]),
        enable_checkpointing=bool(PLAN["checkpoint"]),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        log_every_n_steps=5,
    )
    loaders = (
        DataLoader(Samples(2 * batches, "data")),
        DataLoader(Samples(2 * VALIDATION_BATCHES, "evaluation")),
    )
    trainer.fit(Module(), *loaders)


def main(plans):
    import torch._dynamo  # noqa: F401

    home = os.getcwd()
    for plan in plans:
        os.makedirs(folder := os.path.join(home, str(plan["seed"])))
        os.chdir(folder)
        if (rank := fork_ranks()) is not None:
            PLAN.update(plan)
            inside.group()
            (plain if plan["style"] == "plain" else under_lightning)(rank)
            inside.tell(f"planted-{rank}", {"spent": SPENT, "startup": CLOCK["first"] - CLOCK["wrapped"]})
            return


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
