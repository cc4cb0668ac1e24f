"""The cost of one `log` call beside the floor and today's alternatives, and of `import` and `wrap`."""

import json
import statistics
import sys
import time

import trackmerge
from tests.benchmarks.harness import fresh_job, result_of
from tests.support import inside


def interleaved(rank):
    import collections
    import statistics

    import torch

    dist = inside.group()
    torch.optim.SGD([torch.ones(1)], lr=1)  # As in any training job, this loads torch.compile's machinery.
    run = inside.open_wandb()
    tracker = trackmerge.wrap(None)
    floats = {f"train/k{index}": index / 7 for index in range(20)}
    tensors = {key + "t": torch.tensor(value) for key, value in floats.items()}
    floor = collections.deque()
    calls = {
        "floor": lambda step: floor.append(dict(floats)),
        "log_floats": lambda step: tracker.log(floats, step=step),
        "item": lambda step: [tensor.item() for tensor in tensors.values()],
        "log_tensors": lambda step: tracker.log(tensors, step=step),
        "wandb_log": lambda step: run.log(floats),
        "all_reduce": lambda step: dist.all_reduce(torch.stack(list(tensors.values()))),
    }
    micros = collections.defaultdict(list)
    for turn in range(60):
        for name, call in calls.items():
            dist.barrier()
            began = time.perf_counter()
            for step in range(turn * 50, turn * 50 + 50):
                call(step)
            micros[name].append((time.perf_counter() - began) / 50 * 1e6)
        time.sleep(0.1)
        floor.clear()
    inside.tell(f"result-{rank}", {name: statistics.median(times) for name, times in micros.items()})
    tracker.close()
    run.finish()


_START = """
import time
{preload}
began = time.perf_counter()
import trackmerge
imported = time.perf_counter()
tracker = trackmerge.wrap(None)
tracker.target
print(imported - began, time.perf_counter() - imported)
tracker.close()
"""


def start_up(preload, env):
    with fresh_job() as job:
        processes = []
        for _ in range(5):
            processes.append(job.spawn([sys.executable, "-c", _START.format(preload=preload)], env))
            job.wait(processes[-1:])
        lines = [process.log.read_text().splitlines() for process in processes]
        times = [map(float, next(line for line in log if line[0].isdigit()).split()) for log in lines]
    return [round(statistics.median(column) * 1000) for column in zip(*times, strict=True)]


def main():
    micros = result_of(interleaved, 2)[0]
    figures = {f"{name}_us": round(value, 2) for name, value in micros.items()}
    for over, under in [
        ("log_floats", "floor"),
        ("log_tensors", "item"),
        ("wandb_log", "log_floats"),
        ("all_reduce", "log_floats"),
    ]:
        figures[f"{over} / {under}"] = round(micros[over] / micros[under], 1)
    setting = {"TRACKMERGE_SAMPLE_INTERVAL": "1s"}
    figures["import_and_wrap_ms"] = {
        "defaults": start_up("", {}),
        "with a setting": start_up("", setting),
        "with a setting, after torch and wandb": start_up("import torch, wandb", setting),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
