"""The figures that a framework's job gets are measured, or absent."""

import statistics
import time

import pytest

import trackmerge
from tests.integrations.reading import read_csv
from tests.integrations.starting import TRANSFORMERS, run_forked
from tests.support.commands import export, summary


def lightning_program(rank):
    import lightning
    import torch
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self, case):
            super().__init__()
            self.case, self.layer, self.lr = case, torch.nn.Linear(1, 1), 0.01

        def training_step(self, batch, index):
            time.sleep(0.05 * (self.case != "tuned"))
            self.log("loss", loss := self.layer(batch).mean())
            self.log("tokens", 100.0 + 800 * (index % 2), reduce_fx="sum")
            if self.case == "samples":
                self.log("step", 64.0 * self.global_step)
            return loss

        def validation_step(self, batch):
            self.log("epoch_of_batch", float(self.current_epoch + 1), on_step=True, on_epoch=False)

        def on_validation_epoch_end(self):
            if self.case == "validation":
                self.log("score", 30.0 * (rank == 0))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    for case in ("validation", "samples", "tuned"):
        trainer = lightning.Trainer(
            logger=trackmerge.wrap(lightning.pytorch.loggers.CSVLogger(case, "", 0), dir=f"{case}/journal"),
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            use_distributed_sampler=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=False,
            max_epochs=3,
            log_every_n_steps=5,
            limit_val_batches=1.0 * (case == "validation"),
        )
        module, batches = Module(case), torch.utils.data.DataLoader(torch.ones(10, 1))
        if case == "tuned":
            Tuner(trainer).lr_find(module, batches, num_training=20)
        trainer.fit(module, batches, torch.utils.data.DataLoader(torch.ones(20 + 10 * rank, 1)))


@pytest.fixture(scope="module")
def lightning_job(shared_job):
    run_forked(shared_job, "lightning,torch._dynamo", lightning_program)
    return shared_job


def curves(job, case):
    return read_csv(job.folder / case / "version_0" / "metrics.csv")


@pytest.mark.parametrize("case", ["validation", "samples"])
def test_lightnings_step_rate_is_that_of_the_optimizer(lightning_job, case):
    run = curves(lightning_job, case)
    assert max(run.values("rate/steps_per_second")) < 20
    step_ms = statistics.median(run.values("time/step_ms"))
    assert statistics.median(run.values("rate/steps_per_second")) == pytest.approx(1000 / step_ms, rel=0.2)


def test_a_sum_of_every_fifth_batch_has_no_rate(lightning_job):
    keys = curves(lightning_job, "validation").keys
    assert "tokens" in keys and "rate/tokens_per_second" not in keys


def test_unequal_validations_mix_no_epochs(lightning_job):
    assert set(curves(lightning_job, "validation").values("epoch_of_batch")) == {1, 2, 3}


def test_a_placeholder_gets_one_warning(lightning_job):
    (warning,) = [line for line in lightning_job.warnings() if "rank_zero_only" in line]
    assert "'score'" in warning


def test_finding_the_learning_rate_is_no_attempt(lightning_job):
    found = summary(lightning_job.folder / "tuned" / "journal")
    assert (found["attempts"], found["steps"], found["replayed_steps"]) == (1, 30, 0)


def trainer_program(rank):
    import torch
    import transformers as hf

    class InOrder(hf.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class PassesOn(InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            logits = model(input_ids=inputs["input_ids"], **kwargs).logits
            return torch.nn.functional.cross_entropy(logits[0, :-1], inputs["labels"][0, 1:])

    class Drops(InOrder):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return super().training_step(model, inputs)

    class RunsOut(InOrder):
        def training_step(self, *arguments, **options):
            time.sleep(0.1)
            if self.state.global_step == 4 and not vars(self).get("has_failed"):
                self.has_failed = True
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(*arguments, **options)

    class Generates(InOrder):
        def training_step(self, model, inputs, *arguments, **options):
            if self.state.global_step % 2 == 0:
                self.model.eval().generate(inputs["input_ids"][:, :2], min_new_tokens=8, max_new_tokens=8)
                rewards()
            return super().training_step(model, inputs, *arguments, **options)

    def rewards():
        time.sleep(0.5)

    def train(case, make=InOrder, experts=False, frozen=False, **options):
        hf.set_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
        sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        model = hf.AutoModelForCausalLM.from_config(
            (hf.MixtralConfig if experts else hf.LlamaConfig)(**sizes)
        )
        model.model.layers.requires_grad_(not frozen)
        model.model.norm.register_forward_hook(lambda norm, *_: time.sleep(0.1 * (not norm.training)))
        data = [
            {"input_ids": row, "labels": row.masked_fill(torch.arange(29) > 4 + n % 2 * 24, -100)}
            for n, row in enumerate(torch.randint(32, (48, 29)))
        ]
        usual = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "save_strategy": "no"}
        usual |= {"per_device_train_batch_size": 1, "max_steps": 6, "logging_steps": 1, "report_to": []}
        trainer = make(model=model, args=hf.TrainingArguments(case, **usual | options), train_dataset=data)
        trackmerge.wrap(trainer, dir=f"{case}/journal").describe(peak_flops=1e9)
        trainer.train()

    train("dense")
    train("passes_on", PassesOn, frozen=True)
    train("drops", Drops, experts=True)
    train("runs_out", RunsOut, auto_find_batch_size=True, per_device_train_batch_size=2)
    train("generates", Generates)


@pytest.fixture(scope="module")
def trainer_job(shared_job):
    run_forked(shared_job, TRANSFORMERS, trainer_program, env={"HF_HUB_OFFLINE": "1"})
    return lambda case: shared_job.folder / case / "journal"


@pytest.mark.parametrize("case", ["dense", "passes_on", "drops"])
def test_each_ranks_loss_is_over_its_own_tokens_however_the_count_is_used(trainer_job, case):
    losses = [
        float(row["value"])
        for row in export(trainer_job(case))
        if row["key"].endswith("loss") and row["rank"]
    ]
    assert losses == pytest.approx(
        [3.47] * 12, abs=0.2
    )  # An untrained model gives the logarithm of its vocabulary.


@pytest.mark.parametrize(("case", "has_mfu"), [("dense", True), ("passes_on", False), ("drops", False)])
def test_frozen_weights_and_experts_get_no_mfu_from_the_trainers_formula(trainer_job, case, has_mfu):
    assert ("rate/mfu_percent" in summary(trainer_job(case))["rates"]) == has_mfu


def test_steps_before_a_smaller_batch_is_tried_are_replayed(trainer_job):
    found = summary(trainer_job("runs_out"))
    assert (found["steps"], found["replayed_steps"]) == (6, 4)


def test_generation_and_rewards_are_named_and_are_no_evaluation(trainer_job):
    found = summary(trainer_job("generates"))
    assert found["seconds"]["evaluation"] == 0
    seconds = {code["function"]: code["seconds"] for code in found["code"]}
    assert seconds["generate"] > 1.2 and seconds["rewards"] > 0.75


def nan_program(rank):
    import torch
    import transformers

    class Model(torch.nn.Linear):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            factor = float("nan") if (rank, self.calls) == (1, 13) else 1.0
            return {"loss": super().forward(inputs).square().mean() * factor}

    usual = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        "out", max_steps=30, logging_steps=10, save_strategy="no", **usual
    )
    trainer = transformers.Trainer(Model(2, 1), arguments, None, [{"inputs": torch.ones(2)}] * 512)
    trackmerge.wrap(trainer)
    trainer.train()


def test_under_the_trainer_a_nan_between_two_logs_is_traced_to_its_rank_and_step(job):
    run_forked(job, TRANSFORMERS, nan_program)
    found = [each for each in summary(job.journal())["findings"] if each["kind"] == "nonfinite"]
    assert [(each["ranks"], each["since_step"]) for each in found] == [([1], 13)]
