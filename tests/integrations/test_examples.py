"""Each example runs as its docstring says, and its page links to it."""

import sys

import pytest

from tests.support import runs
from tests.support.jobs import ROOT, free_port

PAGES = {
    "lightning_validation": "lightning",
    "fabric_loop": "lightning",
    "transformers_trainer": "transformers",
    "accelerate_loop": "accelerate",
}


@pytest.mark.parametrize("name", PAGES)
def test_example_shows_both_ranks_learning(job, name):
    path = ROOT / f"examples/{name}.py"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    launcher = torchrun if "torchrun" in path.read_text() else []
    env = {"HF_HUB_OFFLINE": "1", "TRACKMERGE_CLOSE_TIMEOUT": 150}  # A busy machine is slow to start the hub.
    job.with_mlflow().wait([job.spawn([sys.executable, *launcher, path], env)])
    boards = {file.parent for file in job.folder.rglob("events.out.*")}
    run = runs.read_tensorboard(*boards) if boards else job.mlflow()
    for rank in range(2):
        losses = run.values(f"ranks/train/loss/rank_{rank}")
        assert losses[-1] < losses[0]
    assert "ranks/time/forward_ms/rank_1" in run.keys


@pytest.mark.parametrize(("name", "page"), PAGES.items())
def test_docs_link_to_the_example(name, page):
    assert f"(../examples/{name}.py)" in (ROOT / f"docs/{page}.md").read_text()
