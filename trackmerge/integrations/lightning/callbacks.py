"""Tells the trackers what a Trainer or Fabric is doing. Lightning loads the factories as entry points."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from trackmerge.integrations.lightning import padding, private
from trackmerge.integrations.lightning.adapter import LoggerAdapter, living
from trackmerge.timing.parts import CHECKPOINT, EVALUATION


def for_lightning() -> list[Any]:
    return _for_trainer("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _for_trainer("pytorch_lightning")


def _for_trainer(package: str) -> list[Any]:
    for adapter in list(living.values()):
        adapter.expect_trainer()
    return [_trainer_callback(package)] if living else []


def for_fabric() -> list[Any]:
    for adapter in list(living.values()):
        adapter.expect_ranks()
    return [TrackmergeFabricCallback()] if living else []


def attach_late(model: Any, adapter: LoggerAdapter) -> None:
    """Adds our callback to a running Trainer that got its wrapped logger after it was made."""
    try:
        trainer = model.trainer
        if trainer.state.status != "running" or adapter not in _adapters(trainer):
            return
    except (AttributeError, RuntimeError):
        return  # No Trainer runs this model.
    _add_callback(trainer)
    adapter.enter(trainer)


def expect(trainer: Any) -> None:
    """For a Trainer that has got wrapped loggers since it was made, and has yet to run."""
    for adapter in _adapters(trainer):
        adapter.expect_trainer()
    _add_callback(trainer)


def _add_callback(trainer: Any) -> None:
    if not any(isinstance(callback, _TrainerHooks) for callback in trainer.callbacks):
        old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
        trainer.callbacks.insert(0, _trainer_callback("pytorch_lightning" if old else "lightning.pytorch"))


def _adapters(host: Any) -> list[LoggerAdapter]:
    trackers = [getattr(logger, "tracker", None) for logger in host.loggers]
    return [
        adapter for tracker in trackers for adapter in list(living.values()) if adapter.tracker is tracker
    ]


class _TrainerHooks:
    """It keeps no state, so checkpoints do not mention it."""

    package: str

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for adapter in _adapters(trainer):
            adapter.enter(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for adapter in _adapters(trainer):
            adapter.watch_monitors(trainer)
            adapter.time(trainer.strategy.model)
            # Many a `training_step` never calls the model's own forward.
            as_forward = functools.partial(adapter.timers.training_step, is_forward=True)
            adapter.bracket(trainer.strategy, "training_step", as_forward)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _begin_evaluation(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _begin_evaluation(trainer, trainer.test_dataloaders)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Keys with `add_dataloader_idx=False` may be reset when the next loader begins, and are logged later.
        for adapter in _adapters(trainer) if dataloader_idx and not batch_idx else ():
            adapter.earlier_rules.update(private.epoch_rules(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for adapter in _adapters(trainer):
            adapter.earlier_rules.clear()
            adapter.evaluation.close()

    on_test_batch_start, on_test_end = on_validation_batch_start, on_validation_end

    def __reduce__(self) -> tuple[Any, ...]:
        return _trainer_callback, (self.package,)


def _begin_evaluation(trainer: Any, loaders: Any) -> None:
    for adapter in _adapters(trainer):
        adapter.evaluation.enter_context(adapter.pause(EVALUATION))
        adapter.begin_evaluation(is_even=padding.are_even(loaders))
    if trainer.is_global_zero and any(not adapter.config.disabled for adapter in _adapters(trainer)):
        padding.warn_once(loaders)


@functools.cache
def _callback_class(package: str) -> type:
    base = importlib.import_module(package).Callback
    return type("TrackmergeCallback", (_TrainerHooks, base), {"package": package})


def _trainer_callback(package: str) -> Any:
    return _callback_class(package)()


class TrackmergeFabricCallback:
    """Times each model that goes through `fabric.setup`."""

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        for adapter in _adapters(fabric):
            if adapter.merges():
                adapter.time(module)
                adapter.pause_in(fabric, "save", CHECKPOINT)
