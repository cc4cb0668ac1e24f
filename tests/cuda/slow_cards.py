"""Slows a random card under each usual form of DDP and FSDP2, and sees which ranks are named, and at what cost.

python -m tests.cuda.launch --cards 4 --alone -m tests.cuda.slow_cards --trials 20 --healthy 10
"""

import argparse
import os
import random
import sys
import tempfile
import time

from tests.support import inside
from tests.support.findings import findings_in
from tests.support.jobs import Job
from tests.timing import forked, recorded

RANKS, STEPS, FACTOR = 4, 34, 1.2
FORMS = (
    "DDP(m)",
    "DDP(compile(m))",
    "compile(DDP(m))",
    "DDP(block.compile())",
    "DDP, checkpointing",
    "DDP, accumulation",
    "fully_shard(m)",
    "fully_shard(compile(block))",
    "compile(fully_shard(m))",
    "fully_shard(block.compile())",
    "fully_shard, checkpointing",
    "fully_shard, accumulation",
)


def build(form):
    """The model, which has a buffer, and a function that takes one step."""
    import contextlib

    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    from tests.cuda import layouts

    def compiled(module, sign):
        return torch.compile(module, backend="aot_eager") if sign in form else module

    blocks = [compiled(layouts.Block(buffer=True), "compile(block)") for _ in range(layouts.BLOCKS)]
    blocks = [checkpoint_wrapper(block) if "checkpointing" in form else block for block in blocks]
    for block in blocks if "block.compile()" in form else ():
        block.compile(backend="aot_eager")
    if "DDP" in form:
        model = torch.nn.parallel.DistributedDataParallel(
            compiled(torch.nn.Sequential(*blocks), "compile(m)")
        )
    else:
        model = fully_shard(torch.nn.Sequential(*map(fully_shard, blocks)))
    model = torch.compile(model, backend="aot_eager") if form.startswith("compile") else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.ones(layouts.BATCH, layouts.WIDTH, device="cuda")

    def step():
        optimizer.zero_grad()
        for left in reversed(range(2 if "accumulation" in form else 1)):
            with model.no_sync() if left and "DDP" in form else contextlib.nullcontext():
                (loss := model(inputs).sum()).backward()
        optimizer.step()
        return loss.detach()

    return model, step


def program(rank, trials, steps, factor):
    import torch

    from tests.cuda import cards, layouts, slow_cards
    from tests.timing import recorded

    dist = layouts.join()
    cards.set_transfer_time(0.001)
    built = None
    for name, form, slow in trials:
        if form != built:
            torch.compiler.reset()
            (model, step), built = slow_cards.build(form), form
            for _ in range(12):  # DDP waits for its card at first.
                step().item()
        batches = 2 if "accumulation" in form else 1
        layouts.PLAN.seconds = {"forward": 0.015 / batches, "backward": 0.03 / batches}
        cards.slow(factor if rank == slow else 1)
        lengths = []
        with recorded.recording(name) as tracker:
            tracker.instrument(model)
            for number in range(steps):
                began = time.perf_counter()
                tracker.log({"loss": step().item()}, number)
                lengths.append(time.perf_counter() - began)
        # Checkpointing runs forward twice.
        work = layouts.BLOCKS * (0.045 + 0.015 * ("checkpointing" in form))
        inside.tell(f"{name}-{rank}", work * (factor - 1) / sorted(lengths)[steps // 2])
    dist.destroy_process_group()


def run(job, trials, factor=FACTOR):
    """Each trial is a name, a form, and the slow rank or None. Gives each name's findings, and the true cost."""
    parent = forked.start(job, program, RANKS, trials=trials, steps=STEPS, factor=factor)
    job.wait([parent], timeout=120 + 20 * len(trials))
    for name, _, _ in trials:
        recorded.merged(job, name)
    return {name: (findings_in(job.folder / name), job.hear(f"{name}-0")) for name, _, _ in trials}


def is_right(findings, slow, cost):
    return any(each.ranks == (slow,) and abs(each.cost - cost) <= 0.1 for each in findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--healthy", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--form", choices=FORMS, action="append")
    given, failed = parser.parse_args(), False
    os.environ.update(inside.ENVIRONMENT)
    for form in given.form or FORMS:
        chance = random.Random(f"{form} {given.seed}")
        slow = [chance.randrange(RANKS) for _ in range(given.trials)] + [None] * given.healthy
        with tempfile.TemporaryDirectory() as folder:
            job = Job(folder, None)
            try:
                results = run(job, [(f"trial{n}", form, rank) for n, rank in enumerate(slow)]).values()
            finally:
                job.clean_up()
        pairs = list(zip(slow, results, strict=True))
        named = sum(is_right(findings, rank, cost) for rank, (findings, cost) in pairs)
        wrong = sum(any(set(each.ranks) - {rank} for each in findings) for rank, (findings, _) in pairs)
        noise = sum(bool(findings) for rank, (findings, _) in pairs if rank is None)
        errors = [
            abs(each.cost - cost)
            for rank, (findings, cost) in pairs
            for each in findings
            if each.rank is not None
        ]
        print(
            f"{form}: {named} of {given.trials} named, {wrong} wrong, {noise} healthy jobs with findings, "
            f"cost off by at most {100 * max(errors, default=0):.1f} points",
            flush=True,
        )
        failed |= bool(wrong or noise or named < 0.9 * given.trials)
    sys.exit(failed)


if __name__ == "__main__":
    main()
