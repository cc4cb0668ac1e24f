"""The loader workers' CPU and memory, of real DataLoaders."""

import statistics
import time

import pytest

import trackmerge
from tests.support import inside


class Spinning:
    """Each item costs CPU time, and touches 128 MiB that the workers have from the rank."""

    def __init__(self, shared):
        self.shared = shared

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        began = time.process_time()
        self.shared.sum()
        while time.process_time() < began + 0.02:
            pass
        return time.process_time() - began


def spin():
    while True:
        pass


def program(rank, method):
    import multiprocessing

    import psutil
    import torch

    sink, key = inside.FileSink(), "process/workers_cpu_percent/rank_0"
    other = multiprocessing.Process(target=spin, daemon=hasattr(torch.multiprocessing, "_set_thread_name"))
    other.start()
    with trackmerge.wrap(sink, sample_interval="200ms", flush_interval="100ms") as tracker:
        tracker.log({"loss": 1})
        inside.until(lambda: len(sink.history("process/cpu_percent/rank_0")) >= 2)
        inside.tell("before", sink.history(key))
        data = Spinning(torch.ones(2**25).share_memory_())
        batches = iter(torch.utils.data.DataLoader(data, num_workers=3, multiprocessing_context=method))
        for _ in range(12):
            next(batches)
        began, spent = time.time(), 0.0
        while time.time() < began + 3:
            spent += next(batches).item()
        workers = [psutil.Process(worker.pid).memory_full_info() for worker in batches._workers]
        sizes = {kind: sum(getattr(worker, kind) for worker in workers) / 2**30 for kind in ("uss", "rss")}
        inside.tell(
            "truth", {"span": [began, time.time()], "percent": spent / (time.time() - began) * 100, **sizes}
        )
        del batches
        ended = time.time()
        inside.until(lambda: time.time() > ended + 0.6)
    inside.tell("ended", ended)
    other.kill()


def assert_only_the_workers_count_and_their_shared_pages_once(job, method):
    job.run(program, beside=[Spinning, spin], method=method)
    run, truth = job.sink(), job.hear("truth")
    began, ended = truth["span"]
    cpu, memory = (
        [value for _, value, at in run.points[f"process/workers_{name}/rank_0"] if began + 0.2 < at < ended]
        for name in ("cpu_percent", "memory_gib")
    )
    assert statistics.fmean(cpu) == pytest.approx(truth["percent"], rel=0.25)
    assert truth["uss"] < memory[-1] < truth["rss"] - 2 * 0.125
    assert job.hear("before") == []
    assert max(run.times("process/workers_memory_gib/sum")) < job.hear("ended") + 0.2


def test_forked_workers(job):
    assert_only_the_workers_count_and_their_shared_pages_once(job, "fork")
