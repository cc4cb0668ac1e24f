"""The CUDA path, on a stand-in for `torch.cuda`. test_trials.py has most of the tests that need a card."""

import math
import os
import signal
import time

import pytest

import trackmerge
from tests.support import inside
from tests.support.simulation import Simulation
from trackmerge.probes import cuda
from trackmerge.rank.staging import PendingScalar, Staging
from trackmerge.timing import stopwatch, timers


def test_staged_values_keep_their_precision_and_their_memory_is_reused():
    import torch

    staging = Staging()
    for _ in range(3):
        tensors = [torch.tensor(1001), torch.ones(()).bfloat16(), torch.tensor(math.nan)] * 2000
        waiting = [PendingScalar(tensor) for tensor in tensors]
        assert all(copy.landed() for copy in staging.copy(waiting))
        assert [float(later) for later in waiting[:3]] == pytest.approx([1001, 1, math.nan], nan_ok=True)
        assert all(later.tensor is None for later in waiting)
    assert len(staging._blocks) == 1


class StandIn:
    """The parts of `torch.cuda` that the timers call. Any two events are 7 ms apart."""

    def __init__(self):
        self.failing = ()

    def __getattr__(self, name):
        answers = {"Event": self, "memory_reserved": 1, "device_count": 1, "query": True, "elapsed_time": 7}

        def call(*arguments, **options):
            if name in self.failing:
                raise RuntimeError(f"CUDA error in {name}")
            return answers.get(name, 0)

        return call


@pytest.fixture
def on_device(tmp_path, monkeypatch):
    device, job = StandIn(), Simulation(tmp_path / "run", 1)
    monkeypatch.setattr(cuda, "started", lambda: device)
    monkeypatch.setattr(stopwatch, "_POOLS", {})
    monkeypatch.setattr(stopwatch, "_EVENTS", [])
    monkeypatch.setattr(timers, "_DEVICE_WAIT", 0)
    own = timers.Timers(job.ranks[0].context)
    own.start()
    return device, job, own


def test_a_cuda_error_stays_the_users_and_closing_goes_on(on_device):
    device, job, own = on_device
    with pytest.raises(RuntimeError, match="their own"):
        for step in range(3):
            with own.timed("load"):
                job.ranks[0].log({"loss": 1}, step)
            with own.timed("work"):
                if step == 2:
                    device.failing = ("record", "query", "is_current_stream_capturing", "current_device")
                    job.ranks[0].context.devices.due = True
                    raise RuntimeError("their own")
    own.stop()
    run = job.close()
    assert run.history("time/load_ms") == [(0, 7), (1, 7)]
    assert len(run.values("loss")) == 3


def test_an_allocator_without_counters_does_not_stop_the_timers(on_device):
    device, job, own = on_device
    device.failing = ("memory_reserved",)
    with own.timed("work"):
        pass
    own.stop()
    assert job.close().values("time/work_ms") == [7]


def test_timings_that_are_pending_at_sigterm_give_no_warning(job):
    def program(rank):
        from signal import SIGTERM

        from trackmerge.probes import cuda

        device = StandIn()
        device.query = lambda: False  # The device never catches up.
        cuda.started = lambda: device
        tracker = trackmerge.wrap(inside.FileSink(), sample_interval="off")
        for step in range(3):
            with tracker.timed("work"):
                tracker.log({"loss": step}, step=step)
        os.kill(os.getpid(), SIGTERM)
        time.sleep(3600)

    assert job.run(program, beside=[StandIn], check=False) == [-signal.SIGTERM]
    assert job.sink().history("loss") == [(0, 0), (1, 1), (2, 2)]
    assert (job.warnings(), job.sink().values("health/dropped_values")) == ([], [])


def test_the_timers_pass_over_a_card_that_holds_only_a_stray_tensor(on_device):
    device, job, _ = on_device
    device.device_count, device.memory_reserved = lambda: 4, [2**21, 0, 2**30, 0].__getitem__
    watch = stopwatch.Stopwatch(job.ranks[0].context.clock, job.ranks[0].context.devices)
    watch.mark()
    assert watch.device == 2


def test_no_copy_is_queued_during_a_capture(on_device):
    import torch

    on_device[0].is_current_stream_capturing = lambda: True
    staging, weight = Staging(), PendingScalar(torch.tensor(3))
    assert staging.copy([weight]) == staging._blocks == []
    assert math.isnan(float(weight))


def two_cards(rank):
    import torch

    sink = inside.FileSink()
    with trackmerge.wrap(sink, sample_interval="50ms", flush_interval="100ms") as tracker:
        held = [torch.empty(2**30, dtype=torch.uint8, device=f"cuda:{index}") for index in (0, 1)]
        key = f"gpu/memory_allocated_gib/rank_0_gpu_{len(held) - 1}"
        inside.until(lambda: tracker.log({"loss": 1}) or (None, 1) in sink.history(key))


@pytest.mark.gpu
def test_a_rank_that_drives_two_cards_reports_each(job):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    job.run(two_cards)
    run = job.sink()
    assert {f"gpu/utilization_percent/rank_0_gpu_{index}" for index in (0, 1)} <= run.keys
    assert run.values("gpu/memory_used_gib/sum")[-1] > run.values("gpu/memory_reserved_gib/sum")[-1] >= 2
