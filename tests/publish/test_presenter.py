"""A tracker that fails or hangs costs one warning and little time. The store is real, with faults patched in."""

import logging
import threading
import time

import pytest

from tests.support import runs
from tests.support.inside import until
from tests.support.journals import Journal
from tests.support.long_run import LongRun
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.journal.attempt import Cursor
from trackmerge.model.findings import Finding
from trackmerge.publish import presenter, uploader


class Hub:
    """Plays the hub's part."""

    def __init__(self, folder, uri, monkeypatch):
        from mlflow import MlflowClient

        monkeypatch.setattr("mlflow.get_tracking_uri", lambda: uri)
        experiment = MlflowClient(uri).create_experiment("e", str(folder / "artifacts"))
        address = address_of(MlflowClient(uri).create_run(experiment).info.run_id, uri)
        self.writer = MlflowWriter(address, 1.0)
        self.client = self.writer.client
        self.journal = Journal(folder / "run", 2, sinks=[address]).log("loss", [[1, 2]])
        self.attached = folder / "artifacts" / address.run / "artifacts/trackmerge/report.html"

    def start(self):
        self.presenter = presenter.Presenter(
            self.journal.attempt, self.journal.manifest, self.journal.upkeep, [self.writer]
        )

    def deliver_rows(self):
        self.journal.attempt.save_cursor(0, Cursor(self.journal.records.end))

    def finish(self):
        deadline = time.monotonic() + 1_000
        until(lambda: self.presenter.finish(deadline, None), 60)
        return deadline


@pytest.fixture
def hub(tmp_path, store, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trackmerge")
    hub = Hub(tmp_path, store, monkeypatch)
    hub.warnings = lambda: [
        r.message for r in caplog.records if r.name.startswith("trackmerge") and r.levelno > logging.INFO
    ]
    yield hub
    hub.presenter.close()
    hub.journal.close()


def test_the_report_is_attached_before_its_link_and_again_soon_after_a_finding(hub):
    hub.deliver_rows()
    hub.start()
    until(lambda: "[Report]" in str(hub.client.get_run(hub.writer.address.run).data.tags))
    assert hub.attached.exists()
    hub.journal.find(Finding("stall", 1, time.time(), 0, "Rank 1 has stalled", "It has."))
    hub.deliver_rows()
    until(lambda: "Rank 1 has stalled" in hub.attached.read_text(), 12)


def refuse(*arguments, **keywords):
    raise OSError("no way to https://me:secret@127.0.0.1/")


def test_a_long_run_gets_its_report_before_it_ends(hub, monkeypatch):
    monkeypatch.setattr(presenter, "_REPORT_GAP", (0.5, 0.1, 0.1))
    hub.deliver_rows()
    hub.start()
    until(hub.attached.exists)
    hub.journal.log("a later key", [[1, 2]])
    hub.deliver_rows()
    until(lambda: b"a later key" in hub.attached.read_bytes())
    assert not hub.warnings()


def test_a_refused_view_costs_one_warning_and_not_the_report(hub, monkeypatch):
    monkeypatch.setattr(uploader, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(hub.client, "set_experiment_tag", refuse)
    hub.start()
    until(lambda: (hub.journal.log("loss", [[1, 2]]), hub.deliver_rows(), hub.warnings())[-1])
    hub.finish()
    hub.presenter.close()
    (warning,) = hub.warnings()
    assert "saved view" in warning and "trackmerge view" in warning and "secret" not in warning
    assert hub.attached.exists()


def test_an_outage_is_left_to_the_forwarder_to_report_and_is_made_up_for(hub, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(hub.client, "get_run", refuse)
        outage.setattr(hub.client, "log_artifact", refuse)
        hub.start()
        deadline = hub.finish()
    assert (hub.journal.run / "report.html").exists() and not hub.attached.exists()
    hub.deliver_rows()
    until(lambda: hub.presenter.finish(deadline, None))
    hub.presenter.close()
    assert hub.attached.exists() and not hub.warnings()


def test_a_tracker_that_stays_down_adds_no_warning(hub, monkeypatch):
    monkeypatch.setattr(hub.client, "get_run", refuse)
    hub.start()
    hub.finish()
    hub.presenter.close()
    assert not hub.warnings()


def test_an_upload_that_hangs_is_given_up_soon_after_the_rows(hub, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(uploader, "_GRACE", 2)  # The view must get through, also on a busy machine.
    monkeypatch.setattr(hub.client, "log_artifact", lambda *arguments: over.wait(100))
    hub.deliver_rows()
    hub.start()
    hub.finish()
    hub.presenter.close()
    over.set()
    (warning,) = hub.warnings()
    assert "report (it did not answer in time)" in warning


def test_a_report_that_cannot_be_written_costs_one_warning_and_not_the_view(hub):
    (hub.journal.run / "report.html").mkdir()
    hub.deliver_rows()
    hub.start()
    hub.finish()
    hub.finish()
    (warning,) = hub.warnings()
    assert "could not be written" in warning
    assert (
        "Charts of all ranks" in hub.client.get_run(hub.writer.address.run).data.tags["mlflow.note.content"]
    )


def test_the_figures_that_a_tracker_gets_are_of_the_whole_run_when_the_journal_is_folded(
    hub, tmp_path, store
):
    job = LongRun(tmp_path / "long", ranks=2, sinks=[hub.writer.address], max_journal_size=100_000)
    job.train(300)
    job.close()
    assert job.pipeline.records.appended_bytes > 3 * job.size()
    job.attempt.save_cursor(0, Cursor(job.pipeline.records.end))
    hub.presenter = presenter.Presenter(job.attempt, job.manifest, job.pipeline.upkeep, [hub.writer])
    hub.finish()
    (run,) = runs.read_mlflow(store)
    assert run.values("trackmerge/wall_seconds") == [pytest.approx(300)]
    assert run.values("trackmerge/data_percent") == [pytest.approx(job.ledger()["data"] / 3, rel=0.01)]
    assert run.values("trackmerge/goodput") == [pytest.approx(job.ledger()["compute"] / 300, rel=0.01)]
