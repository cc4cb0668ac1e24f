"""Finds where a logger's rows go.

What is under a stock logger gets them directly, under the names that the logger would have given them. Any
other logger gets them through its own `log_metrics`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from trackmerge.backends.base import is_a
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import Framework
from trackmerge.integrations import loggers
from trackmerge.integrations.lightning import private
from trackmerge.integrations.relay import Relay, defining_class

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def namer(logger: Any) -> Callable[[str], str]:
    """Gives a key the name that the logger would store it under, if its `log_metrics` is passed over."""
    if backend := loggers.backend_of_class(defining_class(logger, "log_metrics")):
        prefix = private.prefix(logger)
        return lambda key: backend.logged_name(logger, prefix + key)
    return private.prefix(logger).__add__ if _writes_stock_csv(logger) else str


def open_run(logger: Any, framework: Framework, lock: threading.RLock) -> RunHandle:
    config = framework.config
    # A Trainer on one device may run in a process whose loggers Lightning has muted. They have no run there.
    if config.disabled or private.launcher_rank() != 0:
        return Relay(logger, logger.log_metrics, config, lock, save=logger.save)
    beneath = _beneath(logger, framework)
    if beneath and loggers.backend_of_class(defining_class(logger, "log_metrics")):
        return beneath
    write = logger.experiment.log_metrics if _writes_stock_csv(logger) else logger.log_metrics
    return Relay(logger, write, config, lock, save=logger.save, beneath=beneath)


def _beneath(logger: Any, framework: Framework) -> RunHandle | None:
    if loggers.backend_under(logger) or is_a(logger, _PACKAGES, "CSVLogger"):
        return loggers.run_under(logger, framework)
    return loggers.run_shown_by(logger, "experiment", framework)


def _writes_stock_csv(logger: Any) -> bool:
    kind = defining_class(logger, "log_metrics")
    return kind is not None and kind.__name__ == "CSVLogger" and kind.__module__.startswith(_PACKAGES)
