"""Finds where a logger's rows go.

What is under a stock logger gets them directly, under the names that the logger would have given them. Any
other logger gets them through its own `log_metrics`.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from trackmerge.integrations.lightning import private
from trackmerge.integrations.relay import Relay, defining_class, wandb_beneath
from trackmerge.records import Config
from trackmerge.tracker import MlflowTarget, Target, TensorBoardTarget, WandbTarget, address_of

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_STOCK = ("WandbLogger", "MLFlowLogger", "TensorBoardLogger", "CSVLogger")
_NOT_IN_MLFLOW = re.compile(r"[^a-zA-Z0-9_/. -]+")  # What MLFlowLogger removes from a key.


def _stock_name(kind: type | None) -> str | None:
    return (
        kind.__name__ if kind and kind.__name__ in _STOCK and kind.__module__.startswith(_PACKAGES) else None
    )


def family(logger: Any) -> str | None:
    """The stock logger that this one is, or derives from."""
    return next(filter(None, map(_stock_name, type(logger).__mro__)), None)


def _is_stock(logger: Any) -> bool:
    return _stock_name(defining_class(logger, "log_metrics")) is not None


def namer(logger: Any) -> Callable[[str], str]:
    """Gives a key the name that the logger would store it under, if its `log_metrics` is passed over."""
    if not _is_stock(logger):
        return str
    prefix = private.prefix(logger)
    if family(logger) == "MLFlowLogger":
        return lambda key: _NOT_IN_MLFLOW.sub("", prefix + key)
    return lambda key: prefix + key


def open_target(
    logger: Any, config: Config, lock: threading.RLock, current_step: Callable[[], int | None]
) -> Target:
    # A Trainer on one device may run in a process whose loggers Lightning has muted. They have no run there.
    hands_off = config.disabled or private.launcher_rank() != 0
    beneath = None if hands_off else _beneath(logger, config, current_step)
    passed_over = _is_stock(logger) and not hands_off
    if passed_over and beneath:
        return beneath
    write = (
        logger.experiment.log_metrics if passed_over and family(logger) == "CSVLogger" else logger.log_metrics
    )
    return Relay(logger, write, config, lock, save=logger.save, beneath=beneath)


def _beneath(logger: Any, config: Config, current_step: Callable[[], int | None]) -> Target | None:
    kind = family(logger)
    if kind == "WandbLogger" and not logger.experiment.disabled:
        return _wandb(logger, current_step)
    if kind == "MLFlowLogger":
        return MlflowTarget(logger, address_of(logger.run_id, private.tracking_uri(logger)))
    if kind == "TensorBoardLogger":
        return TensorBoardTarget(logger.experiment, time.time(), config.sample_interval or 1.0)
    return None if kind else wandb_beneath(logger, "experiment")


def _wandb(logger: Any, current_step: Callable[[], int | None]) -> Target:
    run = logger.experiment
    target = WandbTarget(run, time.time(), axis=private.wandb_axis(logger), current_step=current_step)
    if logger.save_dir and not os.path.isdir(run.dir):
        # A spawned rank attaches to its launcher's run, and is not told where the files are.
        target.address.options["folder"] = os.path.abspath(logger.save_dir)
    return target
