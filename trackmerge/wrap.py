"""Chooses the adapter for a target."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Protocol, TypeVar, overload

from trackmerge.backends.base import is_a
from trackmerge.model.config import Config
from trackmerge.probes import collectives
from trackmerge.tracker import claims
from trackmerge.tracker.tracker import Tracker, start_tracker

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


class _LightningLogger(Protocol):
    """Describes one to type checkers, without importing Lightning."""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> Any: ...
    def log_metrics(self, *args: Any, **kwargs: Any) -> Any: ...
    def finalize(self, *args: Any, **kwargs: Any) -> Any: ...


_Logger = TypeVar("_Logger", bound=_LightningLogger)


# The result is both the logger's own type and one with `.tracker`, which Python's types cannot express.
@overload
def wrap(target: _Logger, **settings: Any) -> _Logger | Any: ...
@overload
def wrap(target: list[_Logger] | tuple[_Logger, ...], **settings: Any) -> list[_Logger | Any]: ...
@overload
def wrap(target: object = None, **settings: Any) -> Tracker: ...
def wrap(target: Any = None, **settings: Any) -> Any:
    """Makes a logger count on every rank. Call it on every rank.

    `target` is a W&B run, an MLflow run, a `SummaryWriter`, a `Sink`, a list of these, or a callable that
    makes one and is called on rank 0 only. Other ranks may pass None; None on rank 0 keeps the journal only.
    The result is a `Tracker`.

    A Lightning or Fabric logger gives a logger whose `.tracker` is the `Tracker`, and a list of them gives a
    list. A Transformers `Trainer` or an `Accelerator` is hooked up in place, and gives a `Tracker`.

    Each keyword overrides the `TRACKMERGE_*` variable of the same name.
    """
    config = configure(settings)
    claims.claim()
    if isinstance(target, list | tuple) and any(map(_is_logger, target)):
        return _wrap_loggers(list(target), config)
    if _is_logger(target):
        return _wrap_loggers([target], config)[0]
    if is_a(target, "transformers.", "Trainer"):
        from trackmerge.integrations.transformers.adapter import wrap_trainer

        return wrap_trainer(target, config)
    if is_a(target, "accelerate.", "Accelerator"):
        from trackmerge.integrations.accelerate import wrap_accelerator

        return wrap_accelerator(target, config)
    if is_a(target, _LIGHTNING, "Trainer", "Fabric"):
        raise TypeError("trackmerge: in Lightning, wrap the logger: Trainer(logger=trackmerge.wrap(logger)).")
    return start_tracker(target, config)


def _is_logger(thing: object) -> bool:
    return is_a(thing, _LIGHTNING, "Logger")


def _wrap_loggers(loggers: list[Any], config: Config) -> list[Any]:
    from trackmerge.integrations.lightning.logger import wrap_logger

    if others := [type(logger).__name__ for logger in loggers if not _is_logger(logger)]:
        raise TypeError(
            f"trackmerge: a list of Lightning loggers cannot hold {others[0]!r}. Wrap it on its own."
        )
    return [wrap_logger(logger, config) for logger in loggers]


def prepare_torch() -> None:
    """Turns torch's flight recorder on where it is off by default. That must precede the first process group."""
    if collectives.record_is_left_off():
        with contextlib.suppress(ValueError):  # `wrap` tells of a wrong setting.
            if not configure({}).disabled:
                collectives.turn_record_on()


def configure(keywords: dict[str, Any]) -> Config:
    """The settings that these keywords and the environment give."""
    # Loading pydantic takes longer than all the rest of `wrap`, so it is left until there is a value to check.
    if not keywords and not any(name.upper().startswith("TRACKMERGE_") for name in os.environ):
        return Config()
    from trackmerge import settings

    return settings.load(keywords)
