"""Lightning, the Trainer and an unedited loop, on two simulated cards."""

import sys

import pytest

import trackmerge
from tests.support.findings import findings_in
from tests.timing import forked

pytestmark = pytest.mark.simulated


def with_lightning(rank):
    import lightning
    import torch
    from lightning.pytorch.loggers import CSVLogger

    from tests.cuda import layouts

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch, index):
            self.log("own", torch.full((), 10.0 * self.global_rank + index, device=self.device))
            return layouts.work(self.layer(batch), "forward").sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    layouts.PLAN.seconds = {"forward": 0.05, "backward": 0.1}
    options = {"accelerator": "gpu", "devices": 2, "precision": "16-mixed", "enable_progress_bar": False}
    trainer = lightning.Trainer(
        logger=trackmerge.wrap(CSVLogger(".")), max_epochs=1, log_every_n_steps=1, **options
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(40, 2)))


def with_the_trainer(rank):
    import torch
    from transformers import Trainer, TrainingArguments

    from tests.cuda import layouts

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": layouts.work(super().forward(inputs), "forward").sum()}

    layouts.PLAN.seconds = {"forward": 0.05, "backward": 0.1}
    arguments = TrainingArguments(
        "output", max_steps=20, logging_steps=1, disable_tqdm=True, report_to="none"
    )
    trainer = Trainer(model=Model(2, 2), args=arguments, train_dataset=[{"inputs": torch.ones(2)}] * 400)
    trackmerge.wrap(trainer)
    trainer.train()


def unedited(rank):
    from tests.cuda import layouts

    dist = layouts.join()
    layouts.PLAN.seconds = {"forward": 0.025, "backward": 0.05}
    training = layouts.build("ddp")
    for _ in range(20):
        training.step().item()
    dist.destroy_process_group()


def exported(job):
    import csv
    import io
    from collections import defaultdict

    values = defaultdict(list)
    for row in csv.DictReader(io.StringIO(job.command("export")[1])):
        values[row["key"], row["rank"]].append(float(row["value"]))
    return values


def assert_the_cards_times_and_no_finding(job, values):
    import statistics

    for rank in "01":
        assert statistics.median(values["time/forward_ms", rank]) == pytest.approx(50, abs=15)
        assert statistics.median(values["time/backward_ms", rank]) == pytest.approx(100, abs=15)
        assert values["gpu/memory_allocated_gib", rank]
    assert findings_in(job.folder / ".trackmerge") == []


def test_lightning(job):
    forked.run(job, with_lightning, 2)
    values = exported(job)
    assert [values["own", rank] for rank in "01"] == [list(range(20)), list(range(10, 30))]
    assert_the_cards_times_and_no_finding(job, values)


def test_the_trainer(job):
    forked.run(job, with_the_trainer, 2)
    values = exported(job)
    assert [len(values["train/loss", rank]) for rank in "01"] == [20, 20]
    assert_the_cards_times_and_no_finding(job, values)


def test_an_unedited_loop(job):
    script = job.script(unedited)
    script.write_text(script.read_text().replace("import trackmerge\n", ""))
    launch = [sys.executable, "-m", "tests.cuda.launch", "--cards", 2, script]
    job.command("run", "--", *launch)
    assert_the_cards_times_and_no_finding(job, exported(job))
