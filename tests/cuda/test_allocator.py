"""torch's allocator is read by the training thread, and by no other."""

import time

import pytest

import trackmerge
from tests.support import inside


class Allocator:
    """The parts of `torch.cuda` that tell of memory. It notes which threads ask."""

    def __init__(self):
        self.gibibytes, self.readers, self.capturing = 1, set(), False

    def memory_stats_as_nested_dict(self, index):
        import threading

        self.readers.add(threading.current_thread().name)
        counters = {"all": dict.fromkeys(("current", "peak"), self.gibibytes * 2**30)}
        return {"allocated_bytes": counters, "reserved_bytes": counters}

    def is_current_stream_capturing(self):
        return self.capturing

    def __getattr__(self, name):
        return lambda *_: int(name == "device_count")


def watch(elsewhere):
    import threading

    import torch

    from trackmerge.probes import cuda

    allocator, sink, model = Allocator(), inside.FileSink(f"{elsewhere}.jsonl"), torch.nn.Linear(1, 1)
    cuda.started = lambda: allocator
    tracker = trackmerge.wrap(sink, sample_interval="50ms", flush_interval="100ms")
    samples = lambda: [value for _, value in sink.history("gpu/memory_allocated_gib/rank_0")]  # noqa: E731

    def log_on_a_helper():
        helper = threading.Thread(target=tracker.log, args=({"aside": 1},), name="helper")
        helper.start()
        helper.join()

    def hold(gibibytes, act, *, shows):
        allocator.gibibytes, began, count = gibibytes, time.monotonic(), len(samples())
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
        allocator.capturing = True
        hold(5, lambda: tracker.log({"loss": 1}), shows=False)

    if elsewhere:
        (trainer := threading.Thread(target=train, name="trainer")).start()
        trainer.join()
    else:
        train()
    tracker.close()
    inside.tell(f"readers-{elsewhere}", sorted(allocator.readers))


def program(rank):
    watch(elsewhere=False)
    watch(elsewhere=True)


@pytest.fixture(scope="module")
def watched(shared_job):
    shared_job.run(program, beside=[Allocator, watch])
    return shared_job


@pytest.mark.parametrize(("elsewhere", "reader"), [(False, "MainThread"), (True, "trainer")])
def test_a_log_or_a_hook_reads_it_and_the_last_reading_is_repeated_meanwhile(watched, elsewhere, reader):
    values = watched.sink(f"{elsewhere}.jsonl").values("gpu/memory_allocated_gib/rank_0")
    assert watched.hear(f"readers-{elsewhere}") == [reader]
    assert set(values) - {1} == {2, 4}
    assert min(values.count(2), values.count(4)) > 5
