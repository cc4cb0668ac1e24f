"""The hub's record of a sink, when there is nothing to send and across restarts."""

import msgspec

from tests.support import inside
from tests.support.simulation import Simulation
from trackmerge.backends import registry
from trackmerge.backends.writer import Fault, Writer
from trackmerge.delivery.progress import SinkProgress
from trackmerge.model import keys
from trackmerge.model.manifest import Address
from trackmerge.model.records import DeliveryStatus


def progress_of(job, kind="object"):
    manifest = msgspec.structs.replace(job.manifest, sinks=[Address(kind, "Sink")])
    return SinkProgress(0, job.attempt, manifest, job.pipeline.rows)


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
    sink = progress_of(Simulation(tmp_path, 1))
    assert fetch(sink, DeliveryStatus()) == []
    assert sink.settled


def test_a_position_in_a_dead_hubs_memory_skips_no_rows(tmp_path):
    job, status = Simulation(tmp_path, 1, max_journal_size=1), DeliveryStatus()
    publish(job, range(5))
    job.advance(40)
    assert fetch(progress_of(job), status) == [0, 1, 2, 3, 4]
    job.crash_hub()
    sink = progress_of(job)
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
        sink = progress_of(job, "mlflow")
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
