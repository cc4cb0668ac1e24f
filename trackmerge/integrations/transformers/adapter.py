"""The adapter of one Trainer, and the callbacks that drive it."""

from __future__ import annotations

import os
import time
from contextlib import AbstractContextManager
from typing import Any

from transformers import TrainerCallback

from trackmerge.backends.handle import RunHandle
from trackmerge.integrations.transformers.own_loss import OwnLoss
from trackmerge.integrations.transformers.reporters import Reporters
from trackmerge.integrations.transformers.workload import Workload
from trackmerge.model.config import Config
from trackmerge.model.records import Op
from trackmerge.rank.identity import Identity
from trackmerge.timing.parts import CHECKPOINT, EVALUATION
from trackmerge.tracker.adapter import Adapter, Rule
from trackmerge.tracker.tracker import Tracker


def wrap_trainer(trainer: Any, config: Config) -> Tracker:
    callbacks = trainer.callback_handler.callbacks
    if earlier := next((each for each in callbacks if isinstance(each, TrackmergeCallback)), None):
        return earlier.adapter.tracker
    adapter = TrainerAdapter(trainer, config)
    if not config.disabled:
        # The reporters must have opened their runs before we begin, and must not end them until we have.
        callbacks.insert(0, TrackmergeEndCallback(adapter))
        callbacks.append(
            TrackmergeCallback(adapter, OwnLoss(trainer, adapter.workload, adapter.training_step))
        )
    return adapter.tracker


class TrainerAdapter(Adapter):
    """Each call of `train` is a stage."""

    def __init__(self, trainer: Any, config: Config) -> None:
        super().__init__(config)
        self.trainer = trainer
        self.workload = Workload(trainer)
        self.reporters = Reporters(trainer, config)

    def begin_training(self) -> None:
        trainer = self.trainer
        if (
            self.in_stage
        ):  # It starts again, as `auto_find_batch_size` does, so the steps so far will be replayed.
            self.end_stage("finished")
        else:
            self.context.journal_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        self.forget_models()
        self.workload.begin_training()
        # The Trainer logs a step once it has counted it.
        who = Identity(trainer.args.process_index, trainer.args.world_size)
        self.begin_stage(who, lambda: trainer.state.global_step + 1)
        # Evaluation goes past the distributed wrapper, and must not be taken for loading data.
        for model in (trainer.model_wrapped, trainer.model):
            self.time(model)
        self.pause_in(trainer, "evaluate", EVALUATION)
        for method in ("_save_checkpoint", "save_model"):
            self.pause_in(trainer, method, CHECKPOINT)

    def training_step(self) -> AbstractContextManager[None]:
        return self.timers.training_step(is_forward=False)

    def stage_ended(self) -> None:
        self.forget_pauses()

    def open_runs(self) -> list[RunHandle]:
        return self.reporters.open(self.in_stage)

    def target(self) -> Any:
        return None if self.trainer.args.process_index else self.trainer


class _Callback(TrainerCallback):
    """The tracker serves one Trainer. A copy, as a hyperparameter search sends out, trains without it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()


class TrackmergeCallback(_Callback):
    """The last callback: it begins the stage, and logs this rank's loss whenever the Trainer logs its own."""

    def __init__(self, adapter: TrainerAdapter, loss: OwnLoss) -> None:
        self.adapter, self._loss = adapter, loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss.reset()
        self.adapter.begin_training()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.adapter.workload.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss.end_step()
        self.adapter.timers.note_work(*self.adapter.workload.end_step())

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        # A `compute_loss` that logs a `loss` of its own does not end the Trainer's window.
        if logs and "loss" in logs and self.adapter.in_stage and not self._loss.is_in_step:
            loss, steps = self._loss.take()
            key = self.adapter.reporters.loss_key()
            self.adapter.log({key: loss}, state.global_step, Rule(Op.SHARE, steps))
        # The totals that end `train` are no curves.
        if logs and "train_loss" not in logs and self.adapter.in_stage and not args.process_index:
            own = {name: v for name, v in logs.items() if name != "loss" and isinstance(v, int | float)}
            self.adapter.log(own, state.global_step, Rule(Op.SHARE, rank_zero_only=True))


class TrackmergeEndCallback(_Callback):
    """The first callback: it ends the stage while the reporters' runs are still open."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self._adapter = adapter

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Moves our other callback behind any reporter that was added after `wrap`."""
        callbacks = self._adapter.trainer.callback_handler.callbacks
        for ours in [each for each in callbacks if isinstance(each, TrackmergeCallback)]:
            callbacks.remove(ours)
            callbacks.append(ours)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._adapter.end_stage("finished")
