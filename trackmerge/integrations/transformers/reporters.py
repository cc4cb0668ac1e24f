"""Finds the runs that `report_to` has opened."""

from __future__ import annotations

import json
import logging
import time
from typing import Any

from transformers.integrations.integration_utils import MLflowCallback, TensorBoardCallback, WandbCallback

from trackmerge.records import Config
from trackmerge.tracker import MlflowTarget, Target, TensorBoardTarget, WandbTarget, address_of

logger = logging.getLogger(__name__)

_KNOWN = (WandbCallback, MLflowCallback, TensorBoardCallback)


class Reporters:
    def __init__(self, trainer: Any, config: Config) -> None:
        self._trainer, self._config = trainer, config
        self._mlflow_run: Any = None
        self._warned = False

    def loss_key(self) -> str:
        """MLflow's callback logs `loss` as it is, and the others put `train/` before it."""
        found = self._callbacks()
        return "loss" if found and all(isinstance(each, MLflowCallback) for each in found) else "train/loss"

    def open(self, training: bool) -> list[Target]:
        self._warn_of_others()
        found = (self._target_of(callback, training) for callback in self._callbacks())
        return [target for target in found if target]

    def _callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, _KNOWN)]

    def _target_of(self, callback: Any, training: bool) -> Target | None:
        trainer = self._trainer
        if not training and not _is_set_up(callback):
            callback.on_train_begin(trainer.args, trainer.state, trainer.control, model=trainer.model)
        if isinstance(callback, TensorBoardCallback):
            return TensorBoardTarget(callback.tb_writer, time.time(), self._config.sample_interval or 1.0)
        return self._mlflow(training) if isinstance(callback, MLflowCallback) else self._wandb()

    def _wandb(self) -> Target | None:
        import wandb

        if wandb.run is None or wandb.run.disabled:
            return None
        return WandbTarget(
            wandb.run,
            time.time(),
            axis="train/global_step",
            current_step=lambda: self._trainer.state.global_step,
        )

    def _mlflow(self, training: bool) -> Target:
        import mlflow

        # The callback ends its run with `train`. In a second `train`, its first value would start another.
        run = mlflow.active_run() or (None if training else self._mlflow_run) or mlflow.start_run()
        self._mlflow_run = run
        address = address_of(run.info.run_id, mlflow.get_tracking_uri())
        if self.loss_key() != "loss":
            address.options["rewrite"] = json.dumps([["^ranks/train/loss/", "ranks/loss/"]])
        return MlflowTarget(run, address)

    def _warn_of_others(self) -> None:
        others = sorted(set(self._trainer.args.report_to or ()) - {"wandb", "mlflow", "tensorboard", "none"})
        if others and not self._warned:
            self._warned = True
            logger.warning(
                "trackmerge: report_to=%s gets the Trainer's own values only. Each rank's loss and the system "
                "stats go to W&B, MLflow, TensorBoard and the journal.",
                others,
            )


def _is_set_up(callback: Any) -> bool:
    if isinstance(callback, TensorBoardCallback):
        return callback.tb_writer is not None
    return bool(getattr(callback, "_initialized", False))
