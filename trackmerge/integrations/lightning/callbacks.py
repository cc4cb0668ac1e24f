"""Tells the trackers what a Trainer or Fabric is doing. Lightning loads the factories as entry points."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from trackmerge.integrations.lightning import padding, private
from trackmerge.integrations.lightning.tracker import LoggerTracker, living


def for_lightning() -> list[Any]:
    return _for_trainer("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _for_trainer("pytorch_lightning")


def _for_trainer(package: str) -> list[Any]:
    for tracker in list(living.values()):
        tracker._expect_trainer()
    return [_trainer_callback(package)] if living else []


def for_fabric() -> list[Any]:
    for tracker in list(living.values()):
        tracker._expect_ranks()
    return [TrackmergeFabricCallback()] if living else []


def attach_late(model: Any, logger: Any) -> None:
    try:
        trainer = model.trainer
        if trainer.state.status != "running" or logger not in trainer.loggers:
            return
    except (AttributeError, RuntimeError):
        return  # No Trainer runs this model.
    if not any(isinstance(callback, _TrainerHooks) for callback in trainer.callbacks):
        old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
        trainer.callbacks.insert(0, _trainer_callback("pytorch_lightning" if old else "lightning.pytorch"))
    logger.tracker._enter(trainer)


def _trackers(host: Any) -> list[LoggerTracker]:
    found = (vars(logger).get("tracker") for logger in host.loggers)
    return [tracker for tracker in found if isinstance(tracker, LoggerTracker)]


class _TrainerHooks:
    """It keeps no state, so checkpoints do not mention it."""

    package: str

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for tracker in _trackers(trainer):
            tracker._enter(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        configs = ((tracker, tracker._config) for tracker in _trackers(trainer))
        if timing := [tracker for tracker, config in configs if config.instrument and not config.disabled]:
            from trackmerge.integrations.lightning import steps  # It imports torch.

            model = steps.as_module(trainer.strategy)
            for tracker in timing:
                tracker._time(model)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if _trackers(trainer):
            from trackmerge.integrations.lightning import steps

            steps.restore(trainer.strategy)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _check_padding(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _check_padding(trainer, trainer.test_dataloaders)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Keys with `add_dataloader_idx=False` may be reset when the next loader begins, and are logged later.
        for tracker in _trackers(trainer) if dataloader_idx and not batch_idx else ():
            tracker._earlier_rules.update(private.epoch_rules(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for tracker in _trackers(trainer):
            tracker._earlier_rules.clear()

    on_test_batch_start, on_test_end = on_validation_batch_start, on_validation_end

    def __reduce__(self) -> tuple[Any, ...]:
        return _trainer_callback, (self.package,)


def _check_padding(trainer: Any, loaders: Any) -> None:
    if trainer.is_global_zero and any(not tracker._config.disabled for tracker in _trackers(trainer)):
        padding.warn_once(loaders)


@functools.cache
def _callback_class(package: str) -> type:
    base = importlib.import_module(package).Callback
    return type("TrackmergeCallback", (_TrainerHooks, base), {"package": package})


def _trainer_callback(package: str) -> Any:
    return _callback_class(package)()


class TrackmergeFabricCallback:
    def on_after_setup(self, fabric: Any, module: Any) -> None:
        for tracker in _trackers(fabric):
            if tracker._merges():
                tracker._time(module)
