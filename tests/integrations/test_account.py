"""A real two-rank job loads, evaluates, saves, is killed and resumes. Its account is held to its own clock."""

import collections
import itertools
import json
import time

import pytest

import trackmerge
from tests.integrations.starting import TRANSFORMERS
from tests.support import inside

STEPS, EVERY, KILLED_AT = 30, 10, 27
# `wrap` imports its integration before it reads the clock. That import would count as startup only for the job.
MODULES = {
    "plain": "torch._dynamo",
    "lightning": "lightning,trackmerge.integrations.lightning.logger",
    "trainer": f"{TRANSFORMERS},trackmerge.integrations.transformers.adapter",
}


def train(rank, loop, attempt, steps, every, killed_at):
    import contextlib
    import json
    import os

    import mlflow
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ledger = open(f"clock-{attempt}-{rank}", "w", buffering=1)  # noqa: SIM115
    progress = {"step": 0}

    def note(part, began):
        ledger.write(json.dumps([part, progress["step"], began, time.time()]) + "\n")

    @contextlib.contextmanager
    def clocked(part):
        began = time.time()
        yield
        note(part, began)

    def spend(part, seconds):
        with clocked(part):
            time.sleep(seconds)

    class Samples(torch.utils.data.Dataset):
        def __init__(self, count, part):
            self.count, self.part = count, part

        def __len__(self):
            return self.count

        def __getitem__(self, index):
            spend(self.part, 0.1)
            return {"input_ids": torch.ones(4, dtype=torch.int64)}

    class Model(torch.nn.Module):
        main_input_name = "input_ids"

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def floating_point_ops(self, inputs):
            return 6 * self.num_parameters() * inputs["input_ids"].numel()

        def num_parameters(self, exclude_embeddings=False):
            return 5

        def forward(self, input_ids, return_loss=True):
            progress["forward"] = time.time()
            time.sleep(0.25) if self.training else spend("evaluation", 0.25)
            return {"loss": self.layer(input_ids.float()).square().mean()}

    register_optimizer_step_post_hook(lambda *_: note("compute", progress["forward"]))

    def begin_step(step):
        progress["step"] = step
        if attempt == 1 and step == killed_at:
            note("end", time.time())
            os.kill(os.getpid(), 9)

    def wrap(target):
        note("wrap", time.time())
        return trackmerge.wrap(target)

    run = os.environ["RUN"]
    data, held_out = Samples(2 * steps, "data"), Samples(4, "evaluation")
    resumed = killed_at // every * every if attempt == 2 else 0
    if loop == "plain":
        dist = inside.group()
        model = torch.nn.parallel.DistributedDataParallel(Model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with wrap(lambda: mlflow.start_run(run)) as tracker:
            tracker.instrument(model)
            time.sleep(1)
            dist.barrier()
            for step, batch in zip(range(resumed, steps), torch.utils.data.DataLoader(data), strict=False):
                begin_step(step)
                (loss := model.train()(**batch)["loss"]).backward()
                optimizer.step()
                tracker.log({"loss": loss}, step)
                if step % every == every - 1:
                    with torch.no_grad():
                        for _, batch in zip(range(2), torch.utils.data.DataLoader(held_out), strict=False):
                            model.eval()(**batch)
                    with tracker.timed("checkpoint"):
                        spend("checkpoint", 1)
            note("end", time.time())
    elif loop == "lightning":
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = Model()

            def training_step(self, batch):
                begin_step(self.global_step)
                self.log("loss", loss := self.model(**batch)["loss"])
                return loss

            def validation_step(self, batch):
                self.model(**batch)

            def on_save_checkpoint(self, checkpoint):
                spend("checkpoint", 1)

            def on_train_end(self):
                note("end", time.time())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1)
        logger = lightning.pytorch.loggers.MLFlowLogger(run_id=run, tracking_uri=mlflow.get_tracking_uri())
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
        layout = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "log_every_n_steps": 1}
        trainer = lightning.Trainer(
            logger=wrap(logger),
            callbacks=[saver],
            max_steps=steps,
            limit_train_batches=every,
            **quiet,
            **layout,
        )
        loaders = map(torch.utils.data.DataLoader, (data, held_out))
        trainer.fit(Module(), *loaders, ckpt_path=f"saved/step={resumed}.ckpt" if resumed else None)
    else:
        import transformers

        class Trainer(transformers.Trainer):
            def training_step(self, *arguments, **options):
                begin_step(self.state.global_step)
                return super().training_step(*arguments, **options)

            def _save_checkpoint(self, *arguments, **options):
                with clocked("checkpoint"):
                    time.sleep(1)
                    super()._save_checkpoint(*arguments, **options)
                if self.state.global_step == steps:
                    note("end", time.time())

            def _load_optimizer_and_scheduler(self, checkpoint):
                pass  # Transformers cannot load those on several CPU ranks.

        class StartTogether(transformers.TrainerCallback):
            """Rank 0 sets MLflow up alone. Otherwise the other would wait for that within its first step."""

            def on_train_begin(self, *_, **__):
                torch.distributed.barrier()

        os.environ["MLFLOW_RUN_ID"] = run
        cadence = {"max_steps": steps, "save_steps": every, "eval_steps": every, "eval_strategy": "steps"}
        sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "logging_steps": 1}
        usual = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "report_to": ["mlflow"]}
        arguments = transformers.TrainingArguments("saved", **cadence, **sizes, **usual)
        trainer = Trainer(model=Model(), args=arguments, train_dataset=data, eval_dataset=held_out)
        trainer.add_callback(StartTogether)
        wrap(trainer).describe(peak_flops=1_000)
        trainer.train(f"saved/checkpoint-{resumed}" if resumed else None)


def program(_, loop, modules, **sizes):
    """Imports the framework once, and forks the ranks of both attempts."""
    import importlib

    from tests.integrations.starting import fork_ranks

    for module in modules.split(","):
        importlib.import_module(module)
    for attempt in (1, 2):
        inside.hear(f"begin-{attempt}", timeout=250)
        if (rank := fork_ranks(check=attempt == 2)) is not None:
            train(rank, loop, attempt, **sizes)
            return
        inside.tell(f"ended-{attempt}")


def by_the_clock(job):
    """The seconds of each part, and the seconds just before and after its spans that the job did not clock.

    Those gaps are the framework's own work and the waits for a core, which the account may count in either neighbour.
    """
    seconds, gaps = collections.Counter(), collections.Counter()
    for rank in range(2):
        lives = [
            list(map(json.loads, (job.folder / f"clock-{n}-{rank}").read_text().splitlines())) for n in (1, 2)
        ]
        for attempt, entries in enumerate(lives, 1):
            spans = []
            for part, step, began, ended in entries:
                again = attempt == 1 and step >= KILLED_AT // EVERY * EVERY and part in ("data", "compute")
                seconds["replayed" if again else part] += (ended - began) / 2
                spans.append(("replayed" if again else part, began, ended))
            for (earlier, _, ended), (later, began, _) in itertools.pairwise(spans[1:]):
                gaps.update(dict.fromkeys((earlier, later), max(began - ended, 0) / 2))
            seconds["startup"] += (entries[1][2] - entries[0][2]) / 2
        seconds["downtime"] += (lives[1][0][2] - lives[0][-1][3]) / 2
    return seconds, gaps


@pytest.mark.parametrize("loop", MODULES)
def test_each_part_agrees_with_the_jobs_own_clock(job, loop):
    import mlflow

    job = job.with_mlflow()
    run = mlflow.MlflowClient(job.env["MLFLOW_TRACKING_URI"]).create_run("0").info.run_id
    sizes = {"steps": STEPS, "every": EVERY, "killed_at": KILLED_AT}
    modules = f"{MODULES[loop]},mlflow"
    processes = job.start(program, env={"RUN": run}, beside=[train], loop=loop, modules=modules, **sizes)
    job.tell("begin-1")
    inside.until(lambda: inside.told("ended-1", job.folder) or processes[0].poll(), 200)
    job.wait([])  # The first attempt's hub outlives its ranks.
    job.tell("begin-2")
    job.wait(processes)
    found, (real, gaps) = json.loads(job.command("summary", "--json")[1]), by_the_clock(job)
    seconds = found["seconds"] | {"compute": found["seconds"]["compute"] + found["seconds"]["waiting"]}
    print(loop, {part: [round(each[part], 2) for each in (seconds, real, gaps)] for part in seconds})
    for part in ("startup", "compute", "data", "evaluation", "checkpoint", "downtime", "replayed"):
        tolerance = max(0.1 * real[part], 0.5)
        assert -tolerance <= seconds[part] - real[part] <= max(tolerance, gaps[part]), part
    assert job.mlflow().values("trackmerge/goodput")[-1] == pytest.approx(found["goodput"], abs=0.02)
    if loop == "trainer":
        steps = 1000 / found["step_ms"]["step"]
        assert found["rates"]["rate/tokens_per_second"] == pytest.approx(8 * steps, rel=0.1)
        assert found["rates"]["rate/mfu_percent"] == pytest.approx(12 * steps, rel=0.1)
