"""The recipe in examples/requeue.sbatch, under a real SLURM."""

import json
import os
import sys
import time

from tests.cluster.training import TORCHRUN
from tests.support import inside
from tests.support.commands import summary
from tests.support.jobs import ROOT


def train(rank):
    import torch

    inside.group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        if (rank, step, os.environ.get("SLURM_RESTART_COUNT", "0")) == (1, 8, "0"):
            time.sleep(600)  # The hang.
        model(torch.ones(2)).backward()
        optimizer.step()
    inside.leave_group()


def listen(_):
    from tests.support.webhook import Webhook

    with Webhook() as webhook:
        inside.tell("url", webhook.url)
        inside.hear("over", timeout=280)
    inside.tell("messages", webhook.messages)


def test_an_unedited_job_that_hangs_tells_a_webhook_exits_and_is_requeued(job, slurm):
    listener = job.spawn([*slurm.enter, sys.executable, job.script(listen)])
    script, recipe = job.script(train), ROOT / "examples" / "requeue.sbatch"
    env = {"TRACKMERGE_NOTIFY": job.hear("url"), "TRACKMERGE_EXIT_ON_STALL": "8s"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{slurm.env['PATH']}"
    number = slurm.submit(job, f"exec bash {recipe} {TORCHRUN} {script}", "--requeue", env=env)
    assert slurm.wait(number, 250) == "COMPLETED", job.output()
    job.tell("over")
    job.wait([listener])
    line = next(n for n, text in enumerate(script.read_text().splitlines(), 1) if "The hang." in text)
    told = job.hear("messages")[0]["message"]
    assert "rank 1 on" in told and f'train_script.py", line {line}, in train' in told, json.dumps(told)
    found = summary(job.journal())
    assert (found["attempts"], found["outcome"], found["steps"]) == (2, "finished", 12)
