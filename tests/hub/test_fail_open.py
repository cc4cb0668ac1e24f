"""An error in anything that the hub does beside logging costs one warning, and no value."""

import pytest

from tests.support.commands import export
from tests.support.long_run import LongRun


@pytest.mark.parametrize(
    "broken",
    [
        "diagnosis.waiting.Surveys.settle",
        "diagnosis.work.Windows.add",
        "hub.wait_cells.WaitCells.observe",
        "hub.remarks.RemarkChecks.check",
        "journal.totals.Totals.add",
        "journal.windows.Windows.add",
        "journal.overview.Summariser._note_keys",
        "journal.retention.Retention.enforce",
    ],
)
def test_an_error_costs_one_warning(tmp_path, monkeypatch, caplog, broken):
    monkeypatch.setattr(f"trackmerge.{broken}", lambda *_, **__: 1 / 0)
    job = LongRun(tmp_path, ranks=2, key_count=1)
    job.train(10)
    assert job.close().values("k0") == pytest.approx([values.mean() for values in job.logged])
    assert len(export(tmp_path, "-k", "k0")) == 20
    assert [record.message.count("ZeroDivisionError") for record in caplog.records] == [1]
