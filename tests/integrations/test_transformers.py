"""A tiny language model on two ranks, whose sequences differ in length: first plain, then wrapped."""

import os

import pytest

import trackmerge
from tests.integrations.reading import assert_same_rows, theirs
from tests.integrations.starting import TRANSFORMERS, run_forked
from tests.support import inside, runs
from tests.support.report_page import exported


def program(rank):
    import pickle

    import mlflow
    import torch
    import wandb
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed
    from transformers.integrations import TensorBoardCallback

    counts_tokens = hasattr(Trainer, "get_batch_samples")
    inside.tell(f"counts-tokens-{rank}", counts_tokens)

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class OwnMean(InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            # This is a rank's own mean, whatever num_items_in_batch says.
            self.log({"loss": 0.0})
            return model(**inputs).loss

    class LikeBert(LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, **kwargs):
            """Its loss ignores num_items_in_batch."""
            # Not even a comment on num_items_in_batch changes that.
            output = super().forward(input_ids, **kwargs)
            loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:])
            return type(output)(loss=loss, logits=output.logits)

    def train(kind, make=InOrder, make_model=LlamaForCausalLM, **options):
        set_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = make_model(LlamaConfig(vocab_size=16, **sizes))
        tokens = torch.randint(16, (16, 12))
        data = [
            {"input_ids": row, "labels": row.masked_fill(torch.arange(12) >= 3 + n % 2 * 5 + n % 3, -100)}
            for n, row in enumerate(tokens)
        ]
        seen = []  # The summed loss and the tokens of each micro-batch, worked out from the logits.

        def note(_, args, kwargs, output):
            if model.training:
                labels = kwargs["labels"][0, 1:]
                total = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels, reduction="sum")
                seen.append([total.item(), int((labels != -100).sum())])

        model.register_forward_hook(note, with_kwargs=True)
        os.environ["TENSORBOARD_LOGGING_DIR"] = os.path.abspath(kind)
        usual = {
            "use_cpu": True,
            "ddp_backend": "gloo",
            "per_device_train_batch_size": 1,
            "disable_tqdm": True,
        }
        if not counts_tokens:  # So old that it ignores the variable.
            usual["logging_dir"] = kind
        arguments = TrainingArguments(kind, max_steps=4, logging_steps=2, save_steps=2, **usual, **options)
        trainer = make(model=model, args=arguments, train_dataset=data, eval_dataset=data[:2])
        tracker = trackmerge.wrap(trainer, close_timeout=90) if kind != "plain" else None
        if kind == "mean":
            copies = pickle.loads(pickle.dumps(trainer.callback_handler.callbacks))
            inside.tell(f"copies-{rank}", [type(each).__name__ for each in copies])
        if kind == "local":  # A reporter that comes after `wrap`.
            trainer.add_callback(TensorBoardCallback)
        trainer.train()
        if kind == "wrapped":
            tracker.log({"afterwards": rank}, step=4)
            tracker.close()
        wandb.finish()
        mlflow.flush_async_logging()  # Without it, MLflow 2.14 hangs at exit after a second run.
        inside.tell(f"{kind}-{rank}", {"weights": model.lm_head.weight.tolist(), "seen": seen})

    every = {"report_to": ["mlflow", "wandb", "tensorboard"], "eval_strategy": "steps", "eval_steps": 2}
    if rank == 0:  # Its own folder keeps the plain run apart from the one that the Trainer opens.
        os.makedirs("plain", exist_ok=True)
        inside.open_wandb(dir="plain")
    train("plain", gradient_accumulation_steps=2, **every)
    train("wrapped", gradient_accumulation_steps=2, **every)
    train("mean", OwnMean, report_to=["tensorboard"])
    train("bert", make_model=LikeBert, report_to=["tensorboard"])
    local = {"gradient_accumulation_steps": 2}
    if hasattr(TrainingArguments, "average_tokens_across_devices"):
        local["average_tokens_across_devices"] = False
    train("local", report_to=[], **local)


@pytest.fixture(scope="module")
def found(shared_job):
    run_forked(shared_job.with_mlflow(), f"{TRANSFORMERS},mlflow,wandb", program, env={"HF_HUB_OFFLINE": "1"})
    return {
        kind: {
            "mlflow": mlflow,
            "wandb": runs.read_wandb(shared_job.folder / kind.replace("wrapped", "wandb")),
            "board": runs.read_tensorboard(shared_job.folder / kind),
        }
        for kind, mlflow in zip(("plain", "wrapped"), shared_job.mlflow_runs(), strict=True)
    }


def own_loss(job, kind, rank):
    """Each step's loss over this rank's own tokens, averaged over each window of two steps."""
    seen = job.hear(f"{kind}-{rank}")["seen"]
    if not job.hear("counts-tokens-0"):
        seen = [(loss / count, 1) for loss, count in seen]
    size = len(seen) // 4
    parts = [seen[at : at + size] for at in range(0, len(seen), size)]
    steps = [sum(loss for loss, _ in part) / sum(count for _, count in part) for part in parts]
    return [(end, pytest.approx(sum(steps[end - 2 : end]) / 2, rel=1e-5)) for end in (2, 4)]


LOSS_KEYS = [("mlflow", "loss"), ("wandb", "train/loss"), ("board", "train/loss")]


def test_weights_and_checkpoints_are_as_without_wrap(found, shared_job):
    assert shared_job.hear("wrapped-1") == shared_job.hear("plain-1")
    folders = [shared_job.folder / kind for kind in found]
    plain, wrapped = ({path.relative_to(top) for path in top.glob("checkpoint-*/*")} for top in folders)
    assert plain == wrapped != set()
    assert shared_job.warnings() == []


@pytest.mark.parametrize(("tracker", "key"), LOSS_KEYS)
def test_original_keys_and_loss_are_untouched(found, tracker, key):
    plain, wrapped = found["plain"][tracker], found["wrapped"][tracker]
    assert theirs(wrapped) == theirs(plain) | {"afterwards"}
    assert wrapped.history(key) == plain.history(key) != []
    assert wrapped.history("afterwards") == [(4, 0.5)]


@pytest.mark.parametrize(("tracker", "key"), LOSS_KEYS)
def test_each_rank_has_its_loss_over_its_own_tokens(found, shared_job, tracker, key):
    for rank in range(2):
        history = found["wrapped"][tracker].history(f"ranks/{key}/rank_{rank}")
        assert history == own_loss(shared_job, "wrapped", rank)


@pytest.mark.parametrize("kind", ["mean", "local"])
def test_loss_that_is_a_ranks_own_already_is_not_rescaled(found, shared_job, kind):
    run = runs.read_tensorboard(shared_job.folder / kind)
    assert run.history("ranks/train/loss/rank_1") == own_loss(shared_job, kind, 1)


def test_loss_of_a_model_that_ignores_the_token_count_is_not_rescaled(found, shared_job):
    run = runs.read_tensorboard(shared_job.folder / "bert")
    ranks = zip(run.values("ranks/train/loss/rank_0"), run.values("ranks/train/loss/rank_1"), strict=True)
    assert [sum(pair) / 2 for pair in ranks] == pytest.approx(run.values("train/loss"), abs=1e-3) != []


def test_the_report_has_the_trainers_own_values_and_the_run_gets_no_more_of_them(found, shared_job):
    run = found["wrapped"]["mlflow"]
    journal = shared_job.folder / ".trackmerge" / run.id
    for key in ("eval_loss", "learning_rate"):
        assert list(exported(journal, key, 0).items()) == run.history(key) != []
        assert f'"title":"{key}"' in (journal / "report.html").read_text()
        assert [name for name in run.keys if key in name] == [key]


def test_pickled_trainer_leaves_the_tracker_behind(found, shared_job):
    assert "Trackmerge" not in str(shared_job.hear("copies-1"))


def test_system_stats_and_phases_are_added(found):
    run = found["wrapped"]["mlflow"]
    assert "system/process/memory_gib/rank_1" in run.keys
    assert sorted(step for step, _ in run.history("ranks/time/backward_ms/rank_1")) == [1, 2, 3, 4]
    assert run.info.status == "FINISHED"


def test_wandb_has_the_rows_of_its_unwrapped_twin(found):
    assert_same_rows(found, {"afterwards"})
