"""`trackmerge demo` and `trackmerge doctor`, as a new user runs them."""

import re
import sys
from pathlib import Path

from tests.support.jobs import free_port

NO_TRACKER = {"MLFLOW_TRACKING_URI": None, "WANDB_MODE": None}


def test_the_demo_trains_and_ends_with_the_report_and_the_charts(job):
    _, output = job.with_mlflow().command("demo")
    (run,) = job.mlflow_runs()
    assert [step for step, _ in run.history("train/loss")] == list(range(200))
    assert run.values("train/accuracy")[-1] > 0.9
    clean, noisy = (run.values(f"ranks/train/loss/rank_{rank}") for rank in (0, 1))
    assert min(noisy[100:]) > 2 * max(clean[100:])
    assert {"ranks/time/backward_ms/rank_1", "system/process/memory_gib/rank_1"} <= run.keys
    assert f"{noisy[-1]:.4g}" in output
    report, charts = output.splitlines()[-3:-1]
    assert '"state":"finished","step":199' in Path(report.removeprefix("Report: ")).read_text()
    assert "viewStateShareKey" in output.splitlines()[-1]
    assert "mlflow ui --backend-store-uri sqlite:///" in charts


def test_doctor_under_torchrun(job):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "-m", "trackmerge", "doctor"]
    job.wait([job.with_mlflow().spawn(command, {"TRACKMERGE_SAMPLE_INTERVAL": "200ms"})])
    output = job.output()
    assert re.findall(r"rank (\d) on \S+: reaches the hub", output) == ["0", "1"]
    assert re.search(r"TRACKMERGE_SAMPLE_INTERVAL +0.2 +environment", output)
    assert re.search(r"TRACKMERGE_FLUSH_INTERVAL +5.0 +default", output)
    assert "ok   MLflow answers" in output and "FAIL" not in output
    assert job.mlflow_runs() == [] and not (job.folder / ".trackmerge").exists()
    assert job.messages() == []


def test_doctor_under_srun_finds_ranks_that_disagree(job):
    tasks = [
        {**NO_TRACKER, "SLURM_PROCID": task, "SLURM_STEP_NUM_TASKS": 2, "TRACKMERGE_EVERY_N_STEPS": 1 + task}
        for task in (0, 1)
    ]
    processes = [job.spawn([sys.executable, "-m", "trackmerge", "doctor"], env) for env in tasks]
    assert job.wait(processes, check=False) == [1, 0]
    assert "FAIL TRACKMERGE_EVERY_N_STEPS on rank 1 differs" in job.output()
    assert "ok   every rank reaches the hub" in job.output()


def test_doctor_fails_for_what_would_lose_data(job):
    env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "TRACKMERGE_DIR": "/dev/null/journal"}
    code, output = job.command("doctor", check=False, env=env)
    assert code == 1
    assert "FAIL MLflow does not answer" in output and "FAIL the journal cannot be written" in output
    code, output = job.command("doctor", check=False, env={"TRACKMERGE_FLUSH_INTERVAL": "soon"})
    assert (code, len(output.splitlines())) == (1, 1) and "TRACKMERGE_FLUSH_INTERVAL='soon'" in output
    assert job.command("doctor", env=NO_TRACKER)[0] == 0
