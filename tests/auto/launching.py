"""Runs a command twice, the second time under `trackmerge run`, and compares what came of it."""

import csv
import json
import sys
from pathlib import Path

import pytest

from tests.support.jobs import free_port

PLAIN, FRAMEWORK = (Path(__file__).with_name(name) for name in ("plain.py", "framework.py"))
RUN = [sys.executable, "-m", "trackmerge", "run"]
PATIENT = {"TRACKMERGE_CLOSE_TIMEOUT": 150}  # A busy machine is slow to start the hub.


def torchrun():
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags]


def meeting():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def results(job):
    return [json.loads(path.read_text()) for path in sorted(job.folder.glob("result-*.json"))]


def run_tracked(job, command, *, code=0, env=None):
    """Runs the command under `trackmerge run`, which must have nothing to warn of."""
    process = job.spawn([*RUN, "--", *command], {**PATIENT, **(env or {}), **meeting()})
    assert job.wait([process], check=False, timeout=280) == [code], job.output()
    assert job.warnings() == []


def compare(before, after, command, *, bare_command=None, code=0, env=None):
    """`bare_command` is for the job without `trackmerge run`, if its ranks can be started in a faster way."""
    process = before.spawn(bare_command or command, {**PATIENT, **(env or {}), **meeting()})
    run_tracked(after, command, code=code, env=env)
    assert before.wait([process], check=False, timeout=280) == [code], before.output()
    assert results(after) == results(before) != []


def assert_every_rank_is_charted(job):
    """In the one journal, each rank has its own losses, and the times of each step."""
    job.command("export", job.journal(), "-o", "values.csv")
    with open(job.folder / "values.csv") as file:
        rows = list(csv.DictReader(file))

    def own(key):
        return {int(r["step"]): float(r["value"]) for r in rows if (r["key"], r["rank"]) == (key, str(rank))}

    for rank, result in enumerate(results(job)):  # noqa: B007
        assert own("backward_loss") == pytest.approx(dict(enumerate(map(sum, result["losses"]))))
        for phase in ("data", "forward", "backward", "optimizer"):
            assert [step for step in own(f"time/{phase}_ms") if step] == list(
                range(1, len(result["losses"]))
            ), phase
        assert list(own("time/step_ms")) == list(range(len(result["losses"])))
    sampled = {int(row["rank"]) for row in rows if row["key"] == "process/memory_gib"}
    assert sampled == set(range(len(results(job))))
