"""Ray Train's `TorchTrainer`, whose workers train on a thread other than the main one."""

import os
import tempfile
import time

import pytest

import trackmerge
from tests.cluster import training
from tests.cluster.network import need_modules
from tests.support import inside
from tests.support.commands import summary
from tests.support.jobs import ROOT

STARTUP = ROOT / "trackmerge" / "auto" / "startup"


def loop(config):
    import ray.train
    import torch
    from ray.train.torch import prepare_model

    rank, folder = ray.train.get_context().get_world_rank(), config["folder"]
    model = prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        trackmerge.wrap(lambda: [inside.open_mlflow(), inside.open_wandb()]) as tracker,
        open(f"{folder}/ledger-{rank}", "a", buffering=1) as ledger,
    ):
        tracker.instrument(model, optimizer)
        for step in range(20):
            if (rank, step) == (config["failing"], 15):
                time.sleep(1.5)  # Ray kills the other worker, which takes its last second with it.
                raise RuntimeError("an injected error")
            model(torch.ones(2)).backward()
            optimizer.step()
            tracker.log({"loss": step + rank}, step=step)
            print(step, file=ledger)
            if step % 10 == 0:
                ray.train.report({"step": step})
            time.sleep(0.05)


def unedited_loop(config):
    import ray.train
    import torch
    from ray.train.torch import prepare_model

    model = prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(20):
        if (ray.train.get_context().get_world_rank(), step) == (config["failing"], 15):
            raise RuntimeError("an injected error")
        model(torch.ones(2)).backward()
        optimizer.step()
        time.sleep(0.1)


def program(_, sessions, failing, wraps):
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    settings = {"TRACKMERGE_DIR": os.path.abspath("journals"), "TRACKMERGE_SAMPLE_INTERVAL": "off"}
    small = {"num_cpus": 3, "object_store_memory": 100 * 2**20, "include_dashboard": False}
    ray.init("local", runtime_env={"env_vars": settings}, _temp_dir=sessions, **small)
    trainer = TorchTrainer(
        loop if wraps else unedited_loop,
        train_loop_config={"folder": os.getcwd(), "failing": failing},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.path.abspath("results")),
    )
    try:
        trainer.fit()
    finally:
        ray.shutdown()


@pytest.fixture
def fit(job):
    need_modules("ray")
    # Even with its statistics off, Ray asks the clouds' metadata servers where it is, unless this file tells it.
    (job.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = {
        "HOME": job.folder,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # On any system, this keeps it to loopback.
        "SPT_NOENV": 1,
    }
    job.with_mlflow()
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as sessions:  # A socket's path must be short.
        yield lambda failing=None, wraps=True: job.run(
            program,
            check=False,
            env=env | ({} if wraps else {"PYTHONPATH": f"{STARTUP}:{job.env['PYTHONPATH']}"}),
            beside=[loop, unedited_loop],
            sessions=sessions,
            failing=failing,
            wraps=wraps,
        )


def test_a_job_finishes_with_the_settings_of_its_runtime_env(job, fit):
    assert fit() == [0], job.output()
    training.assert_ended(job, "FINISHED", 0)
    run = job.mlflow()
    assert len(run.values("ranks/time/backward_ms/rank_1")) == 20
    assert [key for key in run.keys if key.startswith("system/")] == []
    assert list(job.folder.glob("journals/*/report.html"))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_a_worker_costs_no_step_and_ends_both_runs(job, fit, failing):
    assert fit(failing) == [1]
    assert "an injected error" in job.output()
    training.assert_both_trackers_have_every_step(job)
    assert job.mlflow().info.status in ("FAILED", "KILLED"), job.output()
    assert job.wandb().exit_codes[-1] in (1, 143)


@pytest.mark.parametrize(("failing", "outcome", "blamed"), [(None, "finished", []), (1, "failed", [[1]])])
def test_an_unedited_job_ends_as_it_really_did(job, fit, failing, outcome, blamed):
    assert fit(failing, wraps=False) == [int(failing is not None)], job.output()
    found = summary(job.folder / "journals")
    assert found["outcome"] == outcome
    assert [finding["ranks"] for finding in found["findings"] if finding["kind"] == "crash"] == blamed
    assert failing or (found["findings"], found["steps"]) == ([], 20)
