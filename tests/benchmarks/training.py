"""How long trackmerge delays the training thread of a two-rank DDP job with 50 ms steps and 20 keys a step.

The delay is the CPU time in our calls and hooks, plus the stall: wall time less the thread's CPU and run-
queue time. It counts where the thread gave up the CPU, as it must to wait for the GIL; the rest is time
that a hypervisor took, and is shown as `stolen`. The wait for the other rank is no stall of ours, so the
stall is taken over the rest of the step, and scaled to the whole. Hooks are costed against a twin model
without them, in alternating order. The first 500 steps are left out.
"""

import json
import sys
import time

import trackmerge
from tests.benchmarks.harness import result_of
from tests.support import inside

CASES = [
    ("nothing", False),
    ("wandb", False),
    ("mlflow", False),
    ("in rank 0", False),
    ("wandb", True),
    ("mlflow", True),
]


def train(rank, sink, instrument, steps):
    import os
    import resource
    import statistics

    import torch

    class InRankZero:
        """As a logger that trackmerge cannot reopen, around the slowest tracker."""

        def __init__(self):
            import mlflow

            self.mlflow, self.run = mlflow, inside.open_mlflow().info.run_id

        def write(self, rows):
            metric = self.mlflow.entities.Metric
            batch = [metric(k, v, int(r.time * 1000), r.step or 0) for r in rows for k, v in r.values.items()]
            self.mlflow.MlflowClient().log_batch(self.run, batch)

    def twin():
        layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(8)))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3)

    def clocks():
        return time.perf_counter(), time.thread_time(), int(os.pread(queue, 99, 0).split()[1]) / 1e9

    def compute(until):
        """Returns the time watched, the stall and the stolen time."""
        start, lost = clocks(), [0.0, 0.0]
        before, switches = start, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        while before[0] < until:
            for _ in range(8):
                matrix @ matrix
            after, earlier = clocks(), switches
            switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            wall, cpu, queued = (late - early for late, early in zip(after, before, strict=True))
            lost[switches == earlier] += wall - cpu - queued
            before = after
        return before[0] - start[0], *lost

    inside.group()
    queue = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    openers = {"wandb": inside.open_wandb, "mlflow": inside.open_mlflow, "in rank 0": InRankZero}
    tracker = trackmerge.wrap(openers.get(sink), disabled=sink == "nothing")
    twins, matrix = [twin(), twin()], torch.rand(128, 128)
    kinds = torch.nn.Sequential, torch.nn.parallel.DistributedDataParallel
    patched = [(torch.autograd, "_engine_run_backward"), *((kind, "_compiled_call_impl") for kind in kinds)]
    plain = [getattr(owner, name) for owner, name in patched]
    if instrument:
        tracker.instrument(*twins[0])
    patches = [[getattr(owner, name) for owner, name in patched], plain]
    # What is changed in torch for all models would otherwise cost the plain twin too, and so cancel out.
    optimizers = sys.modules["torch.optim.optimizer"]
    names = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
    shared_hooks = [{name: getattr(optimizers, name) for name in names}, {name: {} for name in names}]
    warm_up, totals, hooks = 500, dict.fromkeys(("wall", "watched", "stall", "stolen", "calls"), 0.0), []
    for step in range(warm_up + steps):
        began, spent = time.perf_counter(), [0.0, 0.0]
        for index in (step % 2, 1 - step % 2):
            model, optimizer = twins[index]
            vars(optimizers).update(shared_hooks[index])
            for (owner, name), value in zip(patched, patches[index], strict=True):
                setattr(owner, name, value)
            spent[index] = -time.thread_time()
            model(matrix[:4, :16]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            spent[index] += time.thread_time()
        watched = compute(began + 0.05)
        metrics = {f"train/k{index}": index / (step + 1) for index in range(20)}
        calls = -time.thread_time()
        if sink != "nothing":
            tracker.log(metrics, step=step)
        calls += time.thread_time()
        if step >= warm_up:
            hooks.append(spent[0] - spent[1])
            for name, amount in zip(totals, (time.perf_counter() - began, *watched, calls), strict=True):
                totals[name] += amount
    # Whichever twin runs first finds the caches cold, so each order has its own mean.
    hook_cost = (statistics.fmean(hooks[::2]) + statistics.fmean(hooks[1::2])) / 2
    percent = {
        "calls": totals["calls"] / totals["wall"],
        "hooks": hook_cost * steps / totals["wall"] if instrument else 0,
        "stall": totals["stall"] / totals["watched"],
    }
    percent["delay"] = sum(percent.values())
    percent["stolen"] = totals["stolen"] / totals["watched"]
    inside.tell(f"result-{rank}", {name: round(share * 100, 2) for name, share in percent.items()})
    tracker.close()


def main(steps=1280):
    figures = {}
    for sink, instrument in CASES:
        name = sink + ", instrumented" * instrument
        figures[name] = result_of(train, 2, sink=sink, instrument=instrument, steps=steps)
        print(f"{name}: percent by rank {figures[name]}", file=sys.stderr)
    print(json.dumps({name: [rank["delay"] for rank in ranks] for name, ranks in figures.items()}))


if __name__ == "__main__":
    main()
