"""The CPU time that a step's timing takes from the training thread: ours, and TraceML's in the same run.

Three equal DDP models on two ranks take a step each, in every order in turn: one plain, one instrumented, and one in
TraceML's `trace_step`. Both libraries change torch for all models, so each one's changes are in place only for its own.
Between steps the ranks multiply matrices, which leaves the caches as cold as in real training.

The cost is a mean over the steps after the first 500. Ours includes all the CPU time of the thread that samples stacks,
since that thread takes Python's lock from the one that trains.
"""

import contextlib
import importlib.util
import json
import socket
import subprocess
import sys

import trackmerge
from tests.benchmarks.harness import fresh_job
from tests.support import inside


def train(rank, port, steps):
    import contextlib
    import itertools
    import socket
    import statistics
    import sys
    import threading
    import time

    import torch
    import traceml_ai

    def triplet():
        layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(8)))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3)

    def apply(state):
        for (owner, name), value in zip(changed, state, strict=True):
            setattr(owner, name, value)

    def sampler_seconds():
        (thread,) = (each for each in threading.enumerate() if each.name == "trackmerge-stacks")
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))

    def step_of(name):
        model, optimizer = models[name]
        with traceml_ai.trace_step(model) if name == "traceml" else contextlib.nullcontext():
            model(matrix[:4, :16]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    inside.group()
    socket.getfqdn = socket.gethostname  # TraceML would ask a name server.
    optimizers, matrix = sys.modules["torch.optim.optimizer"], torch.rand(128, 128)
    changed = [(torch.nn.Module, "__call__"), (torch.Tensor, "backward"), (torch.Tensor, "to")]
    changed += [(torch.autograd, "backward"), (torch.autograd, "_engine_run_backward")]
    changed += [
        (kind, "_compiled_call_impl")
        for kind in (torch.nn.Sequential, torch.nn.parallel.DistributedDataParallel)
    ]
    changed += [(optimizers, "_global_optimizer_pre_hooks"), (optimizers, "_global_optimizer_post_hooks")]
    plain = [getattr(owner, name) for owner, name in changed]
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        setattr(optimizers, name, getattr(optimizers, name).copy())
    models = {name: triplet() for name in ("plain", "trackmerge", "traceml")}
    states = {"plain": plain}
    tracker = trackmerge.wrap(None)
    tracker.instrument(*models["trackmerge"])
    states["trackmerge"] = [getattr(owner, name) for owner, name in changed]
    apply([value.copy() if isinstance(value, dict) else value for value in plain])
    traceml_ai.init(
        mode="auto", aggregator_host="127.0.0.1", aggregator_port=port, on_missing_aggregator="raise"
    )
    step_of("traceml")
    states["traceml"] = [getattr(owner, name) for owner, name in changed]
    orders, spent = list(itertools.permutations(models)), {}
    for step in range(-500, steps):
        if step == 0:
            sampled = sampler_seconds()
        began = time.perf_counter()
        for place, name in enumerate(orders[step % len(orders)]):
            apply(states[name])
            start = time.thread_time()
            step_of(name)
            spent.setdefault((name, place), []).extend([time.thread_time() - start] if step >= 0 else [])
        apply(plain)
        while time.perf_counter() < began + 0.05:
            matrix @ matrix
        tracker.log({"loss": 1.0}, step=step + 500)
    # The first in the order finds the caches coldest, so each place has its own mean.
    cost = {name: sum(statistics.fmean(spent[name, place]) for place in range(3)) / 3 for name in models}
    inside.tell(f"samples-{rank}", round((samples := (sampler_seconds() - sampled) / steps) * 1e6))
    cost["trackmerge"] += samples
    inside.tell(
        f"result-{rank}", {name: round((cost[name] - cost["plain"]) * 1e6) for name in list(models)[1:]}
    )
    tracker.close()


def main(steps=1920):
    if not importlib.util.find_spec("traceml_ai"):
        sys.exit("This needs traceml-ai, which `tox -e bench` installs.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-c",
        "from traceml_ai.launcher.cli import main; main()",
        "serve",
        "--mode=summary",
    ]
    command += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}", "--nproc-per-node=2"]
    with fresh_job() as job, contextlib.ExitStack() as stack:
        aggregator = stack.enter_context(subprocess.Popen(command, cwd=job.folder, stdout=subprocess.DEVNULL))
        stack.callback(aggregator.kill)
        job.wait(job.start(train, 2, port=port, steps=steps), timeout=900)
        costs = [job.hear(f"result-{rank}") for rank in range(2)]
        samples = [job.hear(f"samples-{rank}") for rank in range(2)]
    ratio = sum(cost["trackmerge"] for cost in costs) / sum(cost["traceml"] for cost in costs)
    print(
        json.dumps(
            {"microseconds_a_step_by_rank": costs, "of_ours_in_samples": samples, "ratio": round(ratio, 2)}
        )
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
