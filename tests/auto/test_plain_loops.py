"""Unedited plain loops, with and without `trackmerge run`."""

import shlex
import sys

import pytest

from tests.auto.launching import PLAIN, RUN, assert_every_rank_is_charted, compare, results, torchrun
from tests.integrations.starting import FORK
from tests.support import inside, runs
from tests.support.findings import findings_in

FORKED = [*FORK, "torch._dynamo", PLAIN]


def test_a_lone_process_in_a_shell_script_with_workers_and_an_exit_code(bare, job):
    line = shlex.join([sys.executable, str(PLAIN), "--code=3", "--workers=1", "--accumulate=3"])
    compare(bare, job, ["sh", "-c", f"{line}; exit $?"], code=3, env={"RANK": "0", "WORLD_SIZE": "1"})
    assert_every_rank_is_charted(job)


def test_torchrun_compiled_with_a_wandb_run_that_opens_late_on_the_last_rank(bare, job):
    pytest.importorskip("torch", "2.3", reason="torch.compile takes all hooks off the optimizers")
    flags = ["--model=compiled", "--tracker=wandb", "--opener=-1", "--opens-at=3"]
    compare(bare, job, [*torchrun(), PLAIN, *flags], bare_command=[*FORKED, *flags])
    assert_every_rank_is_charted(job)

    def history(folder, name):
        (found,) = folder.glob(f"wandb/offline-run-*-{name}")
        return runs.read_wandb(found)

    before, after = (history(each.folder, "theirs") for each in (bare, job))
    assert after.keys == before.keys
    assert all(after.history(key) == before.history(key) != [] for key in ("loss", "iteration"))
    assert (after.axes, after.exit_codes) == (before.axes, before.exit_codes)
    ours = history(job.folder, "theirs-ranks")
    for rank, result in enumerate(results(job)):
        assert ours.values(f"ranks/backward_loss/rank_{rank}") == [loss for (loss,) in result["losses"]]
    assert ours.exit_codes == [0]
    assert "theirs" in job.command("list")[1]


def test_spawn_and_fsdp2_with_an_mlflow_run(bare, job):
    pytest.importorskip("torch", "2.6", reason="FSDP2 is not public yet")
    command = [sys.executable, PLAIN, "--spawn", "--model=fsdp2", "--accumulate=2", "--tracker=mlflow"]
    compare(bare.with_mlflow(), job.with_mlflow(), command)
    assert_every_rank_is_charted(job)
    before, (after, children) = bare.mlflow(), runs.family(job.mlflow_runs())
    figures = {key for key in after.keys if key.startswith("trackmerge/")}
    assert {"trackmerge/goodput", "trackmerge/step_ms"} <= figures
    assert {key: after.history(key) for key in after.keys - figures} == {
        key: before.history(key) for key in before.keys
    }
    assert "Charts of all ranks" in after.data.tags.pop("mlflow.note.content")
    assert (after.data.tags, after.info.status) == (before.data.tags, before.info.status)
    assert [each.path for each in after.client.list_artifacts(after.id)] == ["trackmerge"]
    assert [len(children[f"rank {rank}"].values("backward_loss")) for rank in range(2)] == [6, 6]


def test_a_script_that_calls_wrap_gets_only_that(bare, job):
    compare(bare, job, [*FORKED, "--wrap"])
    assert not (job.folder / ".trackmerge").exists()
    assert len(list(job.folder.glob("own/*/*/manifest.json"))) == 1


def test_a_slow_rank_a_hang_and_a_crash_are_named(job):
    command = [*RUN, "--stall-timeout", "3s", *torchrun(), PLAIN, "--faults", "--steps=40"]
    process, journal = job.spawn(command), job.folder / ".trackmerge"
    inside.until(lambda: any("wait_for_the_test" in finding.text for finding in findings_in(journal)), 200)
    job.tell("go on")
    assert job.wait([process], check=False) == [1]
    blamed = {(finding.kind, finding.ranks) for finding in findings_in(journal) if finding.ranks}
    assert blamed == {("straggler", (1,)), ("stall", (1,)), ("crash", (1,))}
