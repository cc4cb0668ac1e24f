"""Fabric on two ranks that it launches itself."""

import pytest

import trackmerge
from tests.integrations.reading import read_csv, theirs
from tests.support import inside


def program(_):
    import torch
    from lightning_fabric import Fabric
    from lightning_fabric.loggers import CSVLogger

    loggers = [CSVLogger(".", name, version=0) for name in ("plain", "wrapped", "quiet")]
    loggers[1:] = trackmerge.wrap(loggers[1:], close_timeout=100)
    for logger in loggers[:2]:
        logger.log_metrics({"before": 1}, step=0)
        fabric = Fabric(accelerator="cpu", devices=2, loggers=logger)
        fabric.launch()
        torch.manual_seed(0)
        layer = torch.nn.Linear(1, 1)
        model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
        for step in range(3):
            loss = model(torch.full((1, 1), 1.0 + fabric.global_rank)).square().sum()
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            fabric.log_dict({"loss": loss, "rank": fabric.global_rank}, step=100 + step)
        fabric.save(f"{logger.log_dir}/last.ckpt", {"model": model})
        inside.tell(f"{logger.name}-{fabric.global_rank}", layer.weight.tolist())
    loggers[0].finalize("success")
    if fabric.is_global_zero:
        loggers[2].log_metrics({"alone": 1}, step=0)


@pytest.fixture(scope="module")
def found(shared_job):
    shared_job.run(program)
    return {path.parts[-3]: read_csv(path) for path in shared_job.folder.glob("*/version_0/metrics.csv")}


def test_weights_checkpoints_and_keys_are_as_without_wrap(found, shared_job):
    assert shared_job.hear("wrapped-1") == shared_job.hear("plain-1")
    assert (shared_job.folder / "wrapped/version_0/last.ckpt").exists()
    assert theirs(found["wrapped"]) == theirs(found["plain"])
    assert found["wrapped"].history("ranks/loss/rank_0") == found["plain"].history("loss")
    assert shared_job.warnings() == []


def test_every_rank_counts_and_is_timed(found):
    run = found["wrapped"]
    assert (run.history("before"), run.values("rank")) == ([(0, 1)], [0.5] * 3)
    assert [step for step, _ in run.history("ranks/time/backward_ms/rank_1")] == [100, 101, 102]


def test_rank_that_never_logs_still_joins(found):
    assert found["quiet"].values("alone") == [1]
    assert "process/memory_gib/rank_1" in found["quiet"].keys
