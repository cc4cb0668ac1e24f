"""torch's allocator: who reads it, and what it says of the cards that a rank uses."""

import time

import pytest

import trackmerge
from tests.support import inside
from tests.timing import forked


def watch(elsewhere):
    import threading

    import torch

    sink, model = inside.FileSink(f"{elsewhere}.jsonl"), torch.nn.Identity()
    model.weight = torch.nn.Parameter(torch.ones(1))
    held = [torch.empty(2**30, dtype=torch.uint8, device="cuda")]
    tracker = trackmerge.wrap(sink, sample_interval="50ms", flush_interval="100ms")
    samples = lambda: [value for _, value in sink.history("gpu/memory_allocated_gib/rank_0")]  # noqa: E731

    def log_on_a_helper():
        helper = threading.Thread(target=tracker.log, args=({"aside": 1},), name="helper")
        helper.start()
        helper.join()

    def hold(gibibytes, act, *, shows):
        held[:] = [torch.empty(gibibytes * 2**30, dtype=torch.uint8, device="cuda")]
        began, count = time.monotonic(), len(samples())
        if shows:
            inside.until(lambda: (act(), gibibytes in samples())[1], 30)
        else:
            inside.until(
                lambda: (act(), len(samples()) > count + 5 and time.monotonic() > began + 0.5)[1], 30
            )

    def train():
        tracker.instrument(model)
        hold(2, lambda: tracker.log({"loss": 1}), shows=True)
        hold(3, log_on_a_helper, shows=False)
        hold(4, lambda: model(torch.ones(1)), shows=True)  # No step ends here.
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            hold(5, lambda: tracker.log({"loss": 1}), shows=False)

    if elsewhere:
        (trainer := threading.Thread(target=train, name="trainer")).start()
        trainer.join()
    else:
        train()
    tracker.close()
    held.clear()  # The closures above may outlive this call.


def program(rank):
    import threading

    import torch

    readers, read = set(), torch.cuda.memory_stats_as_nested_dict

    def noting(index):
        readers.add(threading.current_thread().name)
        return read(index)

    torch.cuda.memory_stats_as_nested_dict = noting
    for elsewhere in (False, True):
        watch(elsewhere)
        inside.tell(f"readers-{elsewhere}", sorted(readers))
        readers.clear()


@pytest.fixture(scope="module")
def watched(shared_job):
    shared_job.run(program, beside=[watch])
    return shared_job


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("elsewhere", "readers"), [(False, {"MainThread"}), (True, {"MainThread", "trainer"})]
)
def test_a_log_or_a_hook_reads_it_and_the_last_reading_is_repeated_meanwhile(watched, elsewhere, readers):
    values = watched.sink(f"{elsewhere}.jsonl").values("gpu/memory_allocated_gib/rank_0")
    assert set(watched.hear(f"readers-{elsewhere}")) <= readers
    assert set(values) - {1} == {2, 4}
    assert min(values.count(2), values.count(4)) > 5


def without_counters(rank):
    import torch

    from tests.cuda import cards

    held = torch.ones(1, device="cuda")

    def refuse(*_):
        raise RuntimeError("a pluggable allocator keeps no counters")

    torch.cuda.memory_reserved = torch.cuda.memory_stats_as_nested_dict = refuse
    with trackmerge.wrap(inside.FileSink()) as tracker, tracker.timed("work"):
        cards.occupy(0.5)
    del held


@pytest.mark.simulated
def test_an_allocator_without_counters_does_not_stop_the_timers(job):
    job.run(without_counters)
    assert job.sink().values("time/work_ms") == [pytest.approx(500, abs=100)]
    assert job.warnings() == []


def holding(rank, mebibytes, current):
    import torch

    torch.cuda.set_device(current[rank])
    sizes = enumerate(mebibytes[rank])
    held = [torch.empty(size << 20, dtype=torch.uint8, device=f"cuda:{card}") for card, size in sizes if size]
    with trackmerge.wrap(sink := inside.FileSink(), sample_interval="100ms", flush_interval="100ms"):
        names = [f"gpu/power_watts/rank_{other}" for other in range(len(current))]
        inside.until(
            lambda: all(
                sink.history(name) or sink.history(f"{name}_gpu_{card}")
                for name, card in zip(names, current, strict=True)
            )
        )
        seen = len(sink.history("gpu/power_watts/sum"))
        inside.until(lambda: len(sink.history("gpu/power_watts/sum")) > seen + 3)
    del held


def cards_read(run):
    """The stand-in's utilization tells which card each series is of."""
    prefix = "gpu/utilization_percent/"
    keys = [key for key in run.keys if key.startswith(f"{prefix}rank_")]
    return {key.removeprefix(prefix): {(value - 5) / 10 for value in run.values(key)} for key in keys}


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("mebibytes", "current"),
    [
        ([[900, 0], [2, 900]], [0, 1]),
        ([[900, 0], [2, 900]], [0, 0]),
        ([[2, 2], [2, 2]], [0, 0]),
        ([[900, 0], [2, 0]], [0, 1]),
    ],
    ids=["usual", "no set_device", "tiny model", "no model yet"],
)
def test_tensors_that_stray_onto_card_0_do_not_make_it_another_ranks_card(job, mebibytes, current):
    forked.run(job, holding, 2, optimizers=False, mebibytes=mebibytes, current=current)
    assert cards_read(job.sink()) == {"rank_0": {0}, "rank_1": {1}}


@pytest.mark.simulated
def test_each_card_counts_once_however_the_ranks_hold_them(job):
    """Ranks 0 and 1 drive two cards each, and rank 1 has loaded a checkpoint onto card 0. Rank 2 shares card 1."""
    mebibytes = [[900, 200, 0, 0], [4000, 0, 900, 900], [0, 1024, 0, 0]]
    forked.run(job, holding, 3, optimizers=False, mebibytes=mebibytes, current=[0, 2, 1])
    run = job.sink()
    cards = {"rank_0_gpu_0": 0, "rank_0_gpu_1": 1, "rank_1_gpu_2": 2, "rank_1_gpu_3": 3, "rank_2": 1}
    assert cards_read(run) == {name: {card} for name, card in cards.items()}
    assert max(run.values("gpu/memory_allocated_gib/sum")) == (900 + 200 + 900 + 900 + 1024) / 1024
    assert max(run.values("gpu/power_watts/sum")) == 250.5 * 4
    assert max(run.values("gpu/memory_used_gib/sum")) == 3 * 4
