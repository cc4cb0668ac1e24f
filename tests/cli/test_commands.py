"""`trackmerge report`, `export`, `top` and `view`."""

import csv
import io
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from rich.console import Console

import trackmerge
from tests.support import inside
from tests.support.journals import STARTED, Journal
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.cli import _progress, main
from trackmerge.model.findings import Finding
from trackmerge.model.records import PART_SHIFT, Key, Scope
from trackmerge.report.rank_table import RankTable


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return command


@pytest.mark.parametrize("name", ["report", "export", "top", "view"])
def test_a_wrong_path_gets_one_line(command, tmp_path, name):
    assert name in command("--help") and "DIR" in command(name, "--help")
    for arguments in ([], ["nowhere"], [tmp_path]):
        (line,) = command(name, *arguments, code=1).splitlines()
        assert "journal" in line


def test_a_wrong_output_or_a_run_without_a_tracker_gets_one_line(command, tmp_path):
    run = Journal(tmp_path / "run", 1).log("loss", [1]).close()
    for arguments in (["report", "-o", "no/such"], ["export", "-o", "no/such"], ["view"]):
        assert len(command(*arguments, run, code=1).splitlines()) == 1


def test_report_takes_the_newest_journal_and_shows_progress(command, tmp_path, monkeypatch):
    monkeypatch.setattr(_progress, "_QUIET_START", 0)
    old, new = (Journal(tmp_path / ".trackmerge" / name, 1).log(f"{name}-key", [1]).close() for name in "za")
    os.utime(old / "1/manifest.json", (0, 0))
    output = command("report")
    assert "Reading the journal" in output and output.endswith(".trackmerge/a/report.html\n")
    assert "a-key" in (new / "report.html").read_text()
    command("report", old, "-o", "old.html")
    assert "z-key" in (tmp_path / "old.html").read_text()


def test_export_has_each_value_once_and_exactly(command, tmp_path):
    names = ['=cmd|"x",y', "two\nlines", "'quoted"]
    first = (
        Journal(tmp_path, 2).log("loss", [9], members=[1]).log("loss", [[0.1 + 0.2, math.inf]], revision=1)
    )
    first.log("loss", [[3, 4]], [0], visit=1).log(Key("host/cpu_percent", Scope.NODE_SAMPLE), [50])
    first.log(Key("gpu/power_watts", Scope.RANK_SAMPLE), [70], members=[1 | 3 << PART_SHIFT]).close()
    second = Journal(tmp_path, 2, attempt=2).log("loss", [[5, 6]], [1])
    for name in names:
        second.log(name, [1])
    second.close()

    def rows(*options):
        columns = ("attempt", "key", "step", "visit", "rank", "node", "gpu", "value")
        found = csv.DictReader(io.StringIO(command("export", tmp_path, *options)))
        return [" ".join(row[column] or "-" for column in columns) for row in found]

    assert rows() == [
        "1 loss 0 0 0 0 - 0.30000000000000004",
        "1 loss 0 0 1 0 - inf",
        "1 loss 0 1 0 0 - 3.0",
        "1 loss 0 1 1 0 - 4.0",
        "1 host/cpu_percent - - - 0 - 50.0",
        "1 gpu/power_watts - - 1 0 2 70.0",
        "2 loss 1 0 0 0 - 5.0",
        "2 loss 1 0 1 0 - 6.0",
        *(f"2 {name} 0 0 0 0 - 1.0" for name in ("'" + names[0], names[1], "''quoted")),
    ]
    assert [row.split()[-1] for row in rows("-k", "l*", "-r", 1)] == ["inf", "4.0", "6.0"]
    assert command("export", tmp_path, "-o", "all.csv") == "11 values are in all.csv\n"
    assert "No value matches" in command("export", tmp_path, "-k", "typo", code=1)


def test_top_shows_stats_and_findings_as_text_and_troubled_ranks_first(command, tmp_path):
    journal = Journal(tmp_path, 100, host="[bold]\x1b[2Jh")
    journal.log(Key("rate/steps_per_second", Scope.DERIVED), [[9] * 100, [2.5] * 100])
    journal.log(Key("gpu/utilization_percent", Scope.RANK_SAMPLE), [np.arange(100)])
    journal.find(Finding("stall", 77, STARTED, 7, "", "rank 77 has stalled.\n  File [red]train.py")).close()
    output = command("top", tmp_path)
    assert "100 ranks, finished\nrank 77 has stalled.\n  File [red]train.py\n" in output
    assert output.splitlines()[-1].split()[:6] == ["99", r"[bold]\x1b[2Jh", "closed", "0", "2.5", "99"]
    board, screen = RankTable(journal.attempt), Console(file=io.StringIO(), width=80)
    list(board.read_findings())
    screen.print(board.render(20))
    lines = screen.file.getvalue().splitlines()
    assert len(lines) < 20 and lines[4].split()[0] == "77" and "more ranks" in lines[-1]


def test_top_follows_a_real_job_and_ends_with_it(job):
    def program(rank):
        with trackmerge.wrap() as tracker:
            tracker.log({"loss": 1}, step=41)
            inside.hear("seen")
            tracker.log({"loss": 1}, step=4242)

    running = job.start(program)
    inside.until(lambda: list(job.folder.glob(".trackmerge/*/*/status.json")))
    top = job.spawn([sys.executable, "-m", "trackmerge", "top"], {"FORCE_COLOR": "1", "TERM": "xterm"})
    inside.until(lambda: " live " in top.log.read_text() and " 41 " in top.log.read_text())
    job.tell("seen")
    job.wait([*running, top])
    last = top.log.read_text().rpartition("1 rank, ")[2]
    assert last.startswith("finished") and "4242" in last
    assert job.messages() == [f"trackmerge: the report is in {job.journal()}/report.html"]


def test_view_gives_an_mlflow_run_its_charts_and_report_afterwards(job):
    from mlflow import MlflowClient

    client = MlflowClient(uri := job.with_mlflow().env["MLFLOW_TRACKING_URI"])
    run = client.create_run(client.create_experiment("e", str(job.folder / "artifacts"))).info
    Journal(job.folder / ".trackmerge/run", 2, sinks=[address_of(run.run_id, uri)]).log("a", [[1, 2]]).close()
    (view,) = re.findall(r"viewStateShareKey=([\w-]+)", output := job.command("view")[1])
    assert f"mlflow ui --backend-store-uri {uri}" in output
    assert f"mlflow.sharedViewState.{view}" in client.get_experiment(run.experiment_id).tags
    assert [file.path for file in client.list_artifacts(run.run_id, "trackmerge")] == [
        "trackmerge/report.html"
    ]


def test_export_writes_any_key_whatever_the_locale(tmp_path):
    run = Journal(tmp_path / "run", 1).log("损失", [1]).close()
    result = CliRunner(charset="ascii").invoke(main, ["export", str(run)], catch_exceptions=False)
    assert "损失" in result.stdout_bytes.decode()


def test_a_control_code_in_a_key_reaches_no_terminal_and_stays_in_a_file(tmp_path):
    name = "a\x1b[2J\x9b\x07b"
    run = Journal(tmp_path / "run", 1).log(name, [1]).close()
    words = [sys.executable, "-m", "trackmerge", "export", str(run)]
    piped = subprocess.run(words, stdout=subprocess.PIPE, check=True, timeout=100).stdout
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(words, stdout=terminal, check=True, timeout=100)
        shown = screen.read(4096)
    for output in (piped, shown):
        assert rb"a\x1b[2J\x9b\x07b" in output and b"\x1b" not in output
    CliRunner().invoke(main, ["export", str(run), "-o", str(tmp_path / "all.csv")], catch_exceptions=False)
    assert name in (tmp_path / "all.csv").read_text()
