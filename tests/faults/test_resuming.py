"""A later attempt continues the run, and merges with nothing from the earlier one."""

import os
import sys

import trackmerge
from tests.support import inside


def test_resuming_with_another_world_size(job):
    def program(rank, run_id, value):
        def open_run():
            import mlflow

            return mlflow.start_run(run_id)

        with trackmerge.wrap(open_run) as tracker:
            for step in (1, 2) if run_id else (0, 1):
                tracker.log({"loss": value + rank}, step=step)

    job.with_mlflow().run(program, 3, run_id=None, value=10)
    job.run(program, 2, run_id=job.mlflow().id, value=20)
    assert job.mlflow().history("loss") == [(0, 11), (1, 11), (1, 20.5), (2, 20.5)]
    assert job.mlflow().values("ranks/loss/count") == [3, 3, 2, 2]
    assert {path.name for path in job.journal().iterdir() if path.is_dir()} == {"1", "2"}


def test_an_elastic_restart_reopens_the_same_run(job):
    def program(rank):
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        sink = inside.FileSink()
        tracker = trackmerge.wrap([inside.open_mlflow, inside.open_wandb, sink], flush_interval=0.1)
        tracker.log({"loss": 10 * attempt + rank}, step=0)
        tracker.flush()
        if attempt == 0:
            inside.until(lambda: sink.history("loss"))
            inside.hear("never") if rank else sys.exit(1)

    job.with_mlflow().run(program, 2, torchrun=["--max-restarts=1"])
    assert job.mlflow().history("loss") == job.wandb().history("loss") == [(0, 0.5), (0, 10.5)]
    assert job.mlflow().info.status == "FINISHED"
    assert len(job.wandb().ids) == 1
