"""The hub's delivery to a sink: when there is nothing to send, across restarts, and where a rescue begins."""

import msgspec

from tests.faults.disk import Disk, full
from tests.support import inside
from tests.support.simulation import Simulation, row
from trackmerge.backends import registry
from trackmerge.backends.base import UnsafeTail
from trackmerge.backends.writer import Fault, Writer
from trackmerge.model import keys
from trackmerge.model.manifest import Address
from trackmerge.model.pages import DeliveryStatus, Page
from trackmerge.publish.delivery import Delivery, Tail


def delivery_of(job, kind="object"):
    manifest = msgspec.structs.replace(job.manifest, sinks=[Address(kind, "Sink")])
    return Delivery(0, job.attempt, manifest, job.pipeline.records, job.clock)


def publish(job, steps):
    for step in steps:
        job.ranks[0].log({"loss": step}, step)
        job.ranks[0].recorder.flush()
        job.advance()


def fetch(sink, status):
    """The steps that a forwarder in rank 0 gets, until it has caught up."""
    steps = []
    while (page := sink.feed(status)).end != status.position:
        steps += [row.step for row in page.rows if "loss" in keys.named(row).values]
        status.position = page.end
    return steps


def test_close_does_not_wait_for_a_job_that_logged_nothing(tmp_path):
    sink = delivery_of(Simulation(tmp_path, 1))
    assert fetch(sink, DeliveryStatus()) == []
    assert sink.settled


def test_a_position_in_a_dead_hubs_memory_skips_no_rows(tmp_path, monkeypatch):
    job, status = Simulation(tmp_path, 1), DeliveryStatus()
    monkeypatch.setattr("trackmerge.journal.files.os", disk := Disk(full))
    publish(job, range(5))
    job.advance(40)
    assert fetch(delivery_of(job), status) == [0, 1, 2, 3, 4]
    disk.fate = lambda call, name: None
    job.crash_hub()
    sink = delivery_of(job)
    publish(job, range(5, 8))
    assert fetch(sink, status) == [5, 6, 7]
    publish(job, [8])
    assert fetch(sink, status) == [8]


def test_refused_values_stay_counted_after_a_restart(tmp_path, monkeypatch):
    class Refusing(Writer):
        def write(self, rows):
            if any("loss" in keys.named(row).values for row in rows):
                raise ValueError("no")

        def judge(self, error):
            return Fault.REFUSED

    def refused(steps):
        publish(job, steps)
        sink = delivery_of(job, "mlflow")
        sink.hurry(True)
        inside.until(lambda: sink.delivered)
        sink._forwarder.stop(10)
        job.crash_hub()
        return sink.status.dropped

    monkeypatch.setattr(
        registry.backend_named("mlflow"), "writer", lambda address, manifest, live: Refusing(address)
    )
    job = Simulation(tmp_path, 1)
    assert [refused(range(3)), refused(range(3, 5))] == [3, 5]


def page(end, values):
    return Page([row(step, 0.0, {"loss": 1.0}) for step in range(values)], [], end)


def test_a_large_page_makes_earlier_rows_safe_only_once_it_is_written():
    tail = Tail(UnsafeTail(values=100), 10)
    tail.offer(page(20, 5))
    tail.reach(20, 1.0)
    tail.offer(page(30, 500))
    tail.reach(20, 2.0)
    assert tail.start == 10
    tail.reach(30, 3.0)
    assert tail.start == 20


def test_rows_are_safe_once_later_ones_have_been_written_for_long_enough():
    tail = Tail(UnsafeTail(seconds=30), 0)
    for second in range(1, 101):
        tail.offer(page(second, 1))
        tail.reach(second, float(second))
    assert tail.start == 70
