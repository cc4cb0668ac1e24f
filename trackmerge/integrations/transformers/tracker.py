"""The tracker of one Trainer, and the callbacks that drive it."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from trackmerge.integrations.hosted import HostedTracker
from trackmerge.integrations.transformers.own_loss import OwnLoss
from trackmerge.integrations.transformers.reporters import Reporters
from trackmerge.records import Config, Op
from trackmerge.tracker import Identity, Target


def wrap_trainer(trainer: Any, config: Config) -> HostedTracker:
    callbacks = trainer.callback_handler.callbacks
    if earlier := next((each for each in callbacks if isinstance(each, TrackmergeCallback)), None):
        return earlier.tracker
    tracker = TrainerTracker(trainer, config)
    if not config.disabled:
        # The reporters must have opened their runs before we begin, and must not end them until we have.
        callbacks.insert(0, TrackmergeEndCallback(tracker))
        callbacks.append(TrackmergeCallback(tracker, OwnLoss(trainer)))
    return tracker


class TrainerTracker(HostedTracker):
    def __init__(self, trainer: Any, config: Config) -> None:
        super().__init__(config)
        self._trainer = trainer
        self._reporters = Reporters(trainer, config)

    @property
    def target(self) -> Any:
        return None if self._trainer.args.process_index else self._trainer

    def _begin_training(self) -> None:
        trainer = self._trainer
        self._models.clear()
        self._begin(Identity(trainer.args.process_index, trainer.args.world_size))
        # The Trainer logs a step once it has counted it.
        self._timers.framework_step = lambda: trainer.state.global_step + 1 if self._running else None
        # Evaluation goes past the distributed wrapper, and must not be taken for loading data.
        for model in (trainer.model_wrapped, trainer.model):
            self._time(model)

    def _open_targets(self) -> list[Target]:
        return self._reporters.open(self._running)


class _Callback(TrainerCallback):
    def __reduce__(self) -> tuple[Any, ...]:
        """The tracker serves one Trainer. A copy, as a hyperparameter search sends out, trains without it."""
        return TrainerCallback, ()


class TrackmergeCallback(_Callback):
    def __init__(self, tracker: TrainerTracker, loss: OwnLoss) -> None:
        self.tracker, self._loss = tracker, loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss.reset()
        self.tracker._begin_training()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loss.end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        # A `compute_loss` that logs a `loss` of its own does not end the Trainer's window.
        if logs and "loss" in logs and self.tracker._running and not self._loss.is_in_step:
            loss, steps = self._loss.take()
            key = self.tracker._reporters.loss_key()
            self.tracker._log_reduced({key: loss}, state.global_step, steps, Op.SHARE)


class TrackmergeEndCallback(_Callback):
    def __init__(self, tracker: TrainerTracker) -> None:
        self._tracker = tracker

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Moves our other callback behind any reporter that was added after `wrap`."""
        callbacks = self._tracker._trainer.callback_handler.callbacks
        for ours in [each for each in callbacks if isinstance(each, TrackmergeCallback)]:
            callbacks.remove(ours)
            callbacks.append(ours)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tracker._end("finished")
