"""CUDA tensors, timers and graphs in one process."""

import json
import os
import signal
import sys
import time

import pytest

import trackmerge
from tests.support import inside

pytestmark = pytest.mark.simulated


def program(rank):
    import torch

    from tests.cuda import cards

    def tracking(name):
        return trackmerge.wrap(inside.FileSink(name), flush_interval="100ms", sample_interval="50ms")

    stray, held = torch.ones(1, device="cuda:0"), torch.empty(2**30, dtype=torch.uint8, device="cuda:2")
    with tracking("stray") as tracker:
        for step in range(3):
            with tracker.timed("work"), torch.cuda.device(2):
                cards.occupy(0.5)
            tracker.log({"loss": 1}, step)
    del stray, held

    with tracking("order") as tracker:
        value = torch.zeros((), device="cuda")
        kinds = {"long": (2**53 - 1, torch.int64), "brain": (1.5, torch.bfloat16), "flag": (1, torch.bool)}
        kinds = {
            name: torch.tensor(number, dtype=kind, device="cuda") for name, (number, kind) in kinds.items()
        }
        cards.stop("logged.told")
        for step in range(50):
            tracker.log({"loss": value.fill_(step), **kinds}, step)
        value.fill_(-1)
        time.sleep(1.2)  # Two frames go out meanwhile, and must not take what the pinned memory holds so far.
        inside.tell("logged")

    with tracking("graph") as tracker:
        model, inputs = torch.nn.Linear(2, 2).cuda(), torch.ones(2, 2, device="cuda")
        tracker.instrument(model)
        tracker.log({"before": value.fill_(1)}, 0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), tracker.timed("inside"):
            model(inputs)
            tracker.log({"captured": value.fill_(2)}, 0)
            tracker.log({"weighed": 1}, 0, weight=value)
            time.sleep(1.2)
        for step in (1, 2):
            value.zero_()
            graph.replay()
            tracker.log({"after": value}, step)

    with tracking("workers") as tracker:

        def collate(batch):
            tracker.log({"in a worker": 1})
            with tracker.timed("in a worker"):
                return torch.tensor(batch), sum(sum(own.values()) for own in cards.calls().values())

        tracker.instrument(model)
        tracker.log({"count": value}, 0)
        loader = torch.utils.data.DataLoader(range(6), num_workers=2, collate_fn=collate, pin_memory=True)
        for step, (batch, calls) in enumerate(loader, 1):
            tracker.log({"count": batch.cuda(non_blocking=True)[0], "calls": calls}, step)

    with tracking("failed") as tracker:
        for step in range(3):
            with tracker.timed("work"):
                cards.occupy(0.01)
                tracker.log({"loss": 1}, step)
                cards.fail() if step == 2 else None
            if step < 2:
                torch.cuda.synchronize()
        inside.tell("went on")
        torch.cuda.synchronize()


@pytest.fixture(scope="module")
def ran(shared_job):
    assert shared_job.run(program, check=False) == [1]
    assert inside.told("went on", shared_job.folder), shared_job.output()
    return shared_job


def test_the_timers_pass_over_a_card_that_holds_only_a_stray_tensor(ran):
    assert ran.sink("stray").values("time/work_ms") == pytest.approx([500] * 3, abs=100)


def test_a_tensor_is_logged_with_the_value_that_it_has_at_that_point_of_the_stream(ran):
    run = ran.sink("order")
    assert run.history("loss") == [(step, step) for step in range(50)]
    assert [set(run.values(key)) for key in ("long", "brain", "flag")] == [{2**53 - 1}, {1.5}, {1}]


def test_a_capture_with_logs_hooks_and_timers_in_it_replays(ran):
    run = ran.sink("graph")
    assert (run.values("before"), run.values("captured"), run.values("after")) == ([1], [], [2, 2])


def test_forked_loader_workers_log_nothing_and_make_no_cuda_call(ran):
    run = ran.sink("workers")
    assert run.history("count")[1:] == [(step + 1, step) for step in range(6)]
    assert set(run.values("calls")) == {0}
    assert not [key for key in run.keys if "worker" in key and "in a" in key]


def test_a_cuda_error_stays_the_users_and_closing_goes_on(ran):
    run = ran.sink("failed")
    assert len(run.values("loss")) == 3
    assert run.values("time/work_ms")[:1] == [pytest.approx(10, abs=9)]
    assert "During handling" not in ran.output()
    assert ran.output().rpartition("Traceback")[2].count("torch.cuda.synchronize()") == 1


def terminated(rank):
    from signal import SIGTERM

    import torch

    from tests.cuda import cards

    held = torch.ones(1, device="cuda")
    tracker = trackmerge.wrap(inside.FileSink(), sample_interval="off")
    cards.stop()
    for step in range(3):
        with tracker.timed("work"):
            tracker.log({"loss": step}, step=step)
    os.kill(os.getpid(), SIGTERM)
    held.item()


def test_timings_that_are_pending_at_sigterm_give_no_warning(job):
    assert job.run(terminated, check=False) == [-signal.SIGTERM]
    assert job.sink().history("loss") == [(0, 0), (1, 1), (2, 2)]
    assert (job.warnings(), job.sink().values("health/dropped_values")) == ([], [])


@pytest.mark.gpu
def test_the_benchmark_runs_without_a_hidden_wait_for_the_card(job):
    job.wait([job.spawn([sys.executable, "-m", "tests.benchmarks.gpu"])])
    (line,) = [line for line in job.output().splitlines() if line.startswith("{")]
    assert json.loads(line)["log and instrument, ms a step"] > 0
