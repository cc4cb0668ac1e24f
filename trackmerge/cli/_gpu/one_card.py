"""The trials that each process makes alone. Each returns what it has seen, or raises."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable

import torch

from trackmerge.cli._gpu.rig import Busy, Rig, expect, forbidding_waits, tracking
from trackmerge.probes import GIB, MIB
from trackmerge.tracker.tracker import Tracker

_PATIENCE = 20.0


def tensors(rig: Rig) -> str:
    """`log` takes the value that a tensor has at that point in the stream, and does not wait for it."""
    value = torch.zeros((), device=rig.device)

    def log(tracker: Tracker, step: int) -> None:
        tracker.log({"loss": value.fill_(3)}, step=step)
        value.zero_()

    return _behind_a_kernel(rig, log, 3)


def weights(rig: Rig) -> str:
    """A weighted mean is worked out on the card."""
    values, weight = (torch.tensor(numbers, device=rig.device) for numbers in ([2.0, 6.0], [1.0, 3.0]))
    return _behind_a_kernel(rig, lambda tracker, step: tracker.log({"loss": values}, step, weight=weight), 5)


def _behind_a_kernel(rig: Rig, log: Callable[[Tracker, int], None], expected: float) -> str:
    with tracking() as (tracker, received):
        for step in range(2):  # The first round allocates pinned memory and loads kernels.
            rig.occupy(step)
            began = time.perf_counter()
            with forbidding_waits() if step else contextlib.nullcontext(), tracker.timed("block"):
                log(tracker, step)
            seconds = time.perf_counter() - began
        expect(not torch.cuda.current_stream().query(), f"log waited {seconds:.2f} s for the card")
    got = received["loss"]
    expect(got == [expected] * 2, f"{expected} was logged twice, but {got} arrived")
    return f"a log took {seconds * 1000:.2f} ms behind a kernel of 1 s, and its value is right"


def graph(rig: Rig) -> str:
    """A CUDA call from any of our threads would break the capture."""
    value, captured = torch.zeros((), device=rig.device), torch.cuda.CUDAGraph()
    with tracking() as (tracker, received):
        with tracker.timed("before"):
            tracker.log({"count": value}, step=0)
        with torch.cuda.graph(captured), tracker.timed("inside"):
            value.fill_(1)
            tracker.log({"captured": value}, step=0, weight=value)
            time.sleep(1.5)  # The sender and the sampler both run meanwhile.
        captured.replay()
        tracker.log({"count": value}, step=1)
    expect(received["count"] == [0, 1], f"0 and 1 were logged around it, but {received['count']} arrived")
    expect(not received["captured"], "a tensor that was logged during the capture was not skipped")
    return "a capture of 1.5 s with a log and a timed block in it replays correctly"


def memory(rig: Rig) -> str:
    with tracking() as (tracker, received):
        torch.empty(512 * MIB, dtype=torch.uint8, device=rig.device)
        held = torch.empty(256 * MIB, dtype=torch.uint8, device=rig.device)
        torchs = [torch.cuda.memory_allocated() / GIB, torch.cuda.max_memory_allocated() / GIB]
        deadline = time.monotonic() + _PATIENCE
        ours: list[float] = []
        while ours != torchs and time.monotonic() < deadline:
            tracker.log({"loss": 1})
            time.sleep(0.05)
            ours = [
                v for kind in ("allocated", "peak") for v in received[f"gpu/memory_{kind}_gib/rank_0"][-1:]
            ]
    expect(ours == torchs, f"allocated and peak are {torchs} GiB, but {ours} arrived")
    expect(torch.cuda.max_memory_allocated() / GIB == torchs[1], "torch's peak has been reset")
    del held
    return f"{ours[0]:.3f} GiB allocated and a peak of {ours[1]:.3f} GiB, as torch says"


def event_times(rig: Rig) -> str:
    """Phases are the card's time, while the host runs ahead."""
    model, inputs = Busy(rig, 0.05), torch.ones(2, 4, device=rig.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(steps: int) -> None:
        for _ in range(steps):
            model(inputs).sum().backward()
            optimizer.step()

    with tracking() as (tracker, received):
        tracker.instrument(model, optimizer)
        train(2)
        torch.cuda.synchronize()
        began = time.perf_counter()
        with forbidding_waits():
            train(10)
        launching = (time.perf_counter() - began) * 100
        torch.cuda.synchronize()
        running = (time.perf_counter() - began) * 100
    expect(received["time/forward_ms"], "no phase times arrived")
    forward = statistics.median(received["time/forward_ms"])
    text = (
        f"forward takes {forward:.1f} ms by events, a step {running:.1f} ms by a synchronised clock, "
        f"and its launch {launching:.1f} ms"
    )
    expect(abs(forward - running) < running / 10 and launching < running / 2, text)
    return text
