"""How often, and how soon, is a slow rank named?

    python -m tests.benchmarks.stragglers

Each trial is a job of its own, with its own hub, on real DDP ranks that stay alive between trials. A small
model trains on the CPU, and sleeps stand for the time that a device would take, so that ranks need no core
each. One random rank is delayed by a share of the measured step, in data, forward or backward, or none is.
The last line of output is JSON. `--record` also saves every trial's timings, which CI replays.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import trackmerge
from tests.timing import models

BASE = {"data": 5, "forward": 9, "backward": 16}
PHASES = ("data", "forward", "backward", "sync", "optimizer", "step")
SHAPE = (32, 64)


class Memory:
    def __init__(self):
        self.values = {}

    def write(self, rows):
        for row in rows:
            for key, value in row.values.items():
                self.values.setdefault(key, {}).setdefault(row.step, []).append(value)

    def named(self):
        found = self.values.get("health/straggler_rank", {})
        return [(step, int(rank)) for step, ranks in sorted(found.items()) for rank in ranks]

    def timings(self, ranks):
        """By phase, rank and step."""
        series = lambda phase, rank: sorted(self.values[f"ranks/time/{phase}_ms/rank_{rank}"].items())  # noqa: E731
        return {p: [[round(v[-1], 1) for _, v in series(p, r)] for r in range(ranks)] for p in PHASES}


def plan(options):
    chance = random.Random(options.seed)
    slow = [(chance.randrange(options.ranks), list(BASE)[n % len(BASE)]) for n in range(options.slow)]
    trials = slow + [(None, None)] * options.even
    chance.shuffle(trials)
    return trials


def measure_step(model, optimizer, pause):
    times = []
    for _ in range(30):
        began = time.perf_counter()
        models.train_step(model, optimizer, pause, SHAPE)
        times.append((time.perf_counter() - began) * 1000)
    shared = [statistics.median(times[10:])]
    dist.broadcast_object_list(shared)
    return shared[0]


def run_trial(model, optimizer, pause, options, folder):
    sink = Memory()
    with trackmerge.wrap(sink if dist.get_rank() == 0 else None, dir=folder) as tracker:
        tracker.instrument(model, optimizer)
        for step in range(options.steps):
            tracker.log({"loss": models.train_step(model, optimizer, pause, SHAPE)}, step=step)
    dist.barrier()
    return sink


def run_rank(rank, options, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks)
    pause = models.Pauses(**BASE)
    model = torch.nn.parallel.DistributedDataParallel(models.Model(pause, SHAPE[1]))
    optimizer = models.Optimizer(model.parameters(), pause)
    step_ms = measure_step(model, optimizer, pause)
    results = []
    for slow, phase in plan(options):
        pause.milliseconds.update(BASE)
        if rank == slow:
            pause.milliseconds[phase] += options.delay * step_ms
        sink = run_trial(model, optimizer, pause, options, folder)
        if rank == 0:
            print(f"slow rank {slow}, phase {phase}: named (step, rank) {sink.named()}", flush=True)
            results.append(
                {"rank": slow, "phase": phase, "named": sink.named(), "ms": sink.timings(options.ranks)}
            )
    if rank == 0:
        Path(folder, "results.json").write_text(json.dumps({"step_ms": step_ms, "trials": results}))
    dist.destroy_process_group()


def summarise(trials):
    slow = [trial for trial in trials if trial["rank"] is not None]
    even = [trial for trial in trials if trial["rank"] is None]
    steps = [step + 1 for trial in slow for step, rank in trial["named"] if rank == trial["rank"]]
    return {
        "slow_trials": len(slow),
        "right": len(steps),
        "wrong": sum(rank != trial["rank"] for trial in slow for _, rank in trial["named"]),
        "even_trials": len(even),
        "named_in_even": sum(bool(trial["named"]) for trial in even),
        "median_steps": statistics.median(steps) if steps else None,
        "most_steps": max(steps, default=None),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--slow", type=int, default=40, help="trials with a slow rank")
    parser.add_argument("--even", type=int, default=20, help="trials with none")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--delay", type=float, default=0.2, help="as a share of a step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", type=Path, help="a file for the timings, one trial a line")
    options = parser.parse_args(arguments)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder), options.ranks)
        results = json.loads(Path(folder, "results.json").read_text())
    if options.record:
        kept = [{key: trial[key] for key in ("rank", "phase", "ms")} for trial in results["trials"]]
        options.record.write_text("".join(json.dumps(trial, separators=(",", ":")) + "\n" for trial in kept))
    setting = {"ranks": options.ranks, "step_ms": round(results["step_ms"], 1), "delay": options.delay}
    print(json.dumps({**setting, **summarise(results["trials"]), "seconds": round(time.monotonic() - began)}))


if __name__ == "__main__":
    main()
