"""An error in the evidence that a rank gathers for the diagnosis costs one warning, and no logged value."""

import pytest

from tests.support.simulation import Simulation
from trackmerge.model.frames import Crash, Heartbeat, Survey
from trackmerge.rank import crash
from trackmerge.wire import messages


def fail(*_, **__):
    raise ZeroDivisionError("injected")


def assert_every_value_and_one_warning(tmp_path, caplog, each_step=lambda context: None):
    job = Simulation(tmp_path, 2)
    for step in range(5):
        for rank in job.ranks:
            rank.log({"loss": step + rank.number}, step)
        each_step(job.ranks[1].context)
        job.advance(1)
    assert job.close().history("loss") == [(step, step + 0.5) for step in range(5)]
    warnings = [message for message in caplog.messages if "has failed" in message]
    assert len(set(warnings)) == 1 and len(warnings) <= len(job.ranks)


@pytest.mark.parametrize(
    "name",
    [
        "rank.heartbeat.HeartbeatMonitor.heartbeat",
        "probes.collectives.dump",
        "probes.io.Transfers.latest",
        "rank.context.Facts.mfu",
        "rank.context.Facts.finish",
    ],
)
def test_a_heartbeat_or_fact_that_raises(tmp_path, caplog, monkeypatch, name):
    monkeypatch.setattr(f"trackmerge.{name}", fail)
    assert_every_value_and_one_warning(tmp_path, caplog)


@pytest.mark.parametrize(
    "beat", [Heartbeat(stack="x" * 30_000), Heartbeat(phase=object()), Heartbeat(step=0.5)]
)
def test_a_heartbeat_that_the_hub_would_refuse(tmp_path, caplog, monkeypatch, beat):
    monkeypatch.setattr("trackmerge.rank.heartbeat.HeartbeatMonitor.heartbeat", lambda *_: beat)
    assert_every_value_and_one_warning(tmp_path, caplog)


@pytest.mark.parametrize(
    "report",
    [
        lambda reports: reports.survey.append(fail),
        lambda reports: reports.survey.append(lambda clock: Survey([0], ["forward"], b"short", b"", [])),
        lambda reports: reports.checksums.append(fail),
        lambda reports: setattr(reports, "crash", Crash(0.0, "\udc80")),
    ],
    ids=["survey raises", "survey is malformed", "checksum raises", "crash cannot be encoded"],
)
def test_a_report_that_fails(tmp_path, caplog, report):
    assert_every_value_and_one_warning(tmp_path, caplog, lambda context: report(context.reports))


def test_a_heartbeat_keeps_its_step_and_phase_if_the_stack_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr("trackmerge.probes.collectives.dump", fail)
    job = Simulation(tmp_path, 1)
    job.ranks[0].log({"loss": 1}, 7)
    job.ranks[0].context.activity.enter("forward")
    job.now += 30
    beat = messages.decode(job.ranks[0].frame()).heartbeat
    assert (beat.step, beat.phase, beat.idle) == (7, "forward", 30)


def test_an_error_in_torchs_memory_counters_does_not_reach_log(tmp_path, caplog, monkeypatch):
    class BrokenCuda:
        is_current_stream_capturing = fail

    monkeypatch.setattr("trackmerge.probes.cuda.started", BrokenCuda)
    assert_every_value_and_one_warning(
        tmp_path, caplog, lambda context: setattr(context.devices, "due", True)
    )


def test_an_error_that_cannot_be_described_is_reported_by_its_type(monkeypatch, caplog):
    monkeypatch.setattr("traceback.TracebackException.from_exception", fail)
    assert crash.describe(KeyError("x"), 1.0, with_traceback=True) == Crash(1.0, "KeyError")
    assert len(caplog.messages) == 1
