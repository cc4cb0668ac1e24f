"""One device, in the test's own process."""

import copy
import os
import pickle
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import trackmerge
from tests.integrations import lit
from tests.integrations.reading import read_csv
from tests.support import inside
from trackmerge.backends.wandb.private import lightning_axis
from trackmerge.integrations.lightning import padding, private
from trackmerge.model.notices import Once

CSVLogger = lit.pl.loggers.CSVLogger
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.ranks]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def written(folder):
    return read_csv(folder / "lightning_logs/version_0/metrics.csv")


class Keeping(lit.pl.loggers.Logger):
    name = version = "keeping"

    def __init__(self):
        self.calls, self.may_write, self.writing = [], threading.Event(), threading.Event()
        self.may_write.set()

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.writing.set()
        assert self.may_write.wait(60)
        self.calls.append((step, dict(metrics)))


def test_wrapper_stands_for_the_original():
    original = CSVLogger("logs", "name", version=3)
    wrapped = trackmerge.wrap(original)
    wrapped.note = "set"
    assert isinstance(wrapped, CSVLogger)
    assert isinstance(wrapped.tracker, trackmerge.Tracker)
    assert wrapped.tracker.target is original
    assert trackmerge.wrap(wrapped) is wrapped
    assert (wrapped.save_dir, wrapped.log_dir, original.note) == ("logs", "logs/name/version_3", "set")


def test_what_cannot_be_wrapped_says_what_can():
    with pytest.raises(TypeError, match="wrap the logger"):
        trackmerge.wrap(lit.trainer(False))
    with pytest.raises(TypeError, match="cannot hold 'FileSink'"):
        trackmerge.wrap([CSVLogger("."), inside.FileSink()])


def test_copies_log_to_one_run_and_double_nothing(folder):
    logger = trackmerge.wrap(CSVLogger(".", prefix="p"))
    for step in range(2):
        pickle.loads(pickle.dumps(copy.deepcopy(logger))).log_metrics({"x": torch.tensor(step + 1)}, step)
    logger.finalize("success")
    logger.tracker.log({"y": 5}, step=9)
    logger.tracker.close()
    assert (written(folder).history("p-x"), written(folder).history("y")) == ([(0, 1), (1, 2)], [(9, 5)])


def test_logger_set_after_the_trainer_was_made_is_timed_too(folder):
    trainer = lit.trainer(False, max_epochs=1, accumulate_grad_batches=2)
    trainer.callbacks = [each for each in trainer.callbacks if "Trackmerge" not in type(each).__name__]
    trainer.logger = trackmerge.wrap(CSVLogger("."))
    trainer.fit(lit.Model(0.02))
    run = written(folder)
    assert dict(run.history("time/forward_ms")).keys() == dict(run.history("loss")).keys() == {0, 1}
    assert min(run.values("time/forward_ms")) >= 40
    assert run.values("val@1") == [pytest.approx(3.0)]
    assert not [key for key in run.keys if key.startswith("ranks/")]
    assert "training_step" not in vars(trainer.strategy)


def test_values_arrive_when_training_fails_and_timing_can_be_off(folder):
    class Failing(lit.pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        lit.trainer(trackmerge.wrap(CSVLogger("."), instrument=False), callbacks=[Failing()]).fit(lit.Model())
    assert len(written(folder).values("loss")) == 4
    assert not [key for key in written(folder).keys if key.startswith("time/")]


def test_disabled_wrapper_makes_the_same_calls_as_none(folder):
    plain, inner = Keeping(), Keeping()
    for logger in (plain, trackmerge.wrap(inner, disabled=True)):
        lit.trainer(logger, enable_checkpointing=False).fit(lit.Model())
    assert inner.calls == plain.calls != []
    assert not (folder / ".trackmerge").exists()


def test_callback_does_nothing_without_a_wrapped_logger(folder):
    unused, plain = trackmerge.wrap(Keeping()), Keeping()
    trainer = lit.trainer(plain)
    trainer.fit(lit.Model())
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    assert "TrackmergeCallback" in [type(callback).__name__ for callback in trainer.callbacks]
    assert "Trackmerge" not in str(saved["callbacks"])
    assert (unused.calls, (folder / ".trackmerge").exists()) == ([], False)


def test_blocked_logger_holds_up_neither_logging_nor_saving():
    inner = Keeping()
    logger = trackmerge.wrap(inner, flush_interval="50ms", sample_interval="off")
    logger.log_metrics({"text": "as before", "x": 0}, 0)
    assert inner.calls[0] == (0, {"text": "as before"})
    inner.may_write.clear()
    inner.writing.clear()
    logger.log_metrics({"x": 1}, 1)
    inside.until(inner.writing.is_set)
    logger.log_metrics({"x": 2}, 2)
    logger.save()
    assert all(step < 1 for step, _ in inner.calls)
    inner.may_write.set()
    logger.finalize("success")
    assert [(step, values["x"]) for step, values in inner.calls if "x" in values] == [(0, 0), (1, 1), (2, 2)]


def test_subclass_of_a_stock_logger_gets_steps_and_its_run_gets_samples(job):
    class Doubling(lit.pl.loggers.MLFlowLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics({key: 2 * value for key, value in metrics.items()}, step)

    with mock.patch.dict(os.environ):  # The logger leaves its URI there.
        logger = trackmerge.wrap(Doubling(tracking_uri=job.with_mlflow().env["MLFLOW_TRACKING_URI"]))
        logger.log_metrics({"x": 2}, step=5)
        inside.until(lambda: "system/process/memory_gib/rank_0" in job.mlflow().keys)
        logger.finalize("success")
        sys.modules["mlflow"].set_tracking_uri(None)
    assert job.mlflow().history("x") == [(5, 4)]


def test_manual_optimization_with_two_optimizers_trains_as_before(folder):
    class Manual(lit.Model):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], lr=0.1) for parameter in self.parameters()]

        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, index))
                optimizer.step()

    plain, wrapped = Manual(), Manual()
    lit.trainer(False, max_epochs=1).fit(plain)
    lit.trainer(trackmerge.wrap(CSVLogger(".")), max_epochs=1).fit(wrapped)
    assert lit.weights(wrapped) == lit.weights(plain)
    assert sorted(step for step, _ in written(folder).history("time/optimizer_ms")) == [0, 1, 2, 3]


def test_sampler_that_shards_without_padding_draws_no_warning(caplog, monkeypatch):
    class Uneven(torch.utils.data.DistributedSampler):
        def __len__(self):
            return len(range(self.rank, len(self.dataset), self.num_replicas))

    class Own(torch.utils.data.DistributedSampler):
        def __init__(self):
            self.num_samples = 6

    monkeypatch.setattr(padding, "_once", Once())
    samplers = [Uneven(lit.SCORES, 2, 0), Own()]
    padding.warn_once([torch.utils.data.DataLoader(lit.SCORES, sampler=sampler) for sampler in samplers])
    assert caplog.text == ""


def test_logger_that_lightning_has_muted_stays_silent(folder, caplog, monkeypatch):
    """As on rank 1, when a script goes on to test on one device after a distributed fit."""
    from lightning_utilities.core.rank_zero import rank_zero_only

    logger = trackmerge.wrap(lit.pl.loggers.MLFlowLogger(tracking_uri=f"sqlite:///{folder}/mlflow.db"))
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    monkeypatch.setattr(lit.pl.utilities.rank_zero_only, "rank", 1)
    lit.trainer(logger).validate(lit.Model(), verbose=False)
    assert [record.message for record in caplog.records if record.name.startswith("trackmerge")] == []


def test_fractional_step_goes_to_the_logger_as_before(caplog):
    inner = Keeping()
    logger = trackmerge.wrap(inner)
    for step in (0.5, torch.tensor(1.5)):
        logger.log_metrics({"x": 1}, step)
    assert inner.calls == [(0.5, {"x": 1}), (1.5, {"x": 1})]
    assert caplog.text.count("no whole number") == 1


def test_private_names_are_there_and_have_fallbacks(caplog):
    trainer = lit.trainer(False)
    trainer.fit_loop.epoch_loop._batches_that_stepped += 5
    assert private.logging_step(trainer) == 5
    assert private.prefix(CSVLogger(".", prefix="p")) == "p-"
    assert lightning_axis(lit.pl.loggers.WandbLogger(sync_tensorboard=True)) == "global_step"
    changed = SimpleNamespace(global_step=3, fit_loop=SimpleNamespace(epoch_loop=None))
    assert (private.logging_step(changed), private.rules(changed, {}), private.prefix(changed)) == (3, {}, "")
    assert "plain mean" in caplog.text


def test_a_sum_has_a_rate_if_lightning_passes_every_batch_on(folder):
    class Counting(lit.Model):
        def training_step(self, batch, index):
            self.log("tokens", 100.0, reduce_fx="sum")
            return super().training_step(batch, index)

        def train_dataloader(self):
            return self._shard(torch.linspace(0, 1, 24), 1)

    logger = trackmerge.wrap(CSVLogger("."), instrument=False)
    lit.trainer(logger, max_epochs=1, limit_val_batches=0).fit(Counting())
    run = written(folder)
    steps = dict(run.history("rate/steps_per_second"))
    assert run.history("rate/tokens_per_second") == [(s, pytest.approx(100 * steps[s])) for s in range(1, 24)]


def test_micro_batches_that_log_do_not_multiply_the_step_rate(folder):
    class Clocked(lit.Model):
        def note(self, *_):
            moments.append(time.time())

        on_train_start = on_before_optimizer_step = on_train_end = note

        def train_dataloader(self):
            return self._shard(torch.linspace(0, 1, 48), 1)

    moments = []
    options = {"accumulate_grad_batches": 4, "callbacks": [lit.pl.callbacks.LearningRateMonitor("step")]}
    lit.trainer(trackmerge.wrap(CSVLogger(".")), max_epochs=1, limit_val_batches=0, **options).fit(
        Clocked(0.03)
    )
    rates = dict(written(folder).history("rate/steps_per_second"))
    assert list(rates) == list(range(12))
    assert (
        moments[-2] - moments[1] <= sum(1 / rate for rate in rates.values()) <= moments[-1] - moments[0] + 0.1
    )


def test_the_stages_of_a_logger_without_a_run_id_share_a_journal(folder):
    trainer = lit.trainer(trackmerge.wrap(CSVLogger(".")), max_epochs=1)
    trainer.fit(model := lit.Model())
    trainer.validate(model, verbose=False)
    (journal,) = (folder / ".trackmerge").iterdir()
    assert sorted(path.name for path in journal.iterdir()) == ["1", "2", "report.html"]
