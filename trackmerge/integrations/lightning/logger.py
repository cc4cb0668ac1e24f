"""The logger that `wrap` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trackmerge.integrations.lightning import callbacks
from trackmerge.integrations.lightning.tracker import LoggerTracker
from trackmerge.integrations.relay import split, turn
from trackmerge.records import Config

_PATIENCE = 5.0


class WrappedLogger:
    """Merges the numbers given to `log_metrics`, and is the original logger in every other respect.

    It has no base class, whose members would hide the original's. It reports the original's class instead,
    because the Trainer and many callbacks choose what to do by `isinstance`.
    """

    tracker: LoggerTracker

    def __init__(self, tracker: LoggerTracker) -> None:
        vars(self)["tracker"] = tracker

    def log_metrics(
        self, metrics: Mapping[str, Any], step: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # Further arguments are a subclass's own, and cannot follow a value through the merge.
        if not (args or kwargs) and self.tracker._can_place(step) and self.tracker._merges():
            numbers, metrics = split(metrics)
            self.tracker._log_numbers(numbers, step)
            if not metrics:
                return
        with turn(self.tracker._logger_lock, _PATIENCE):
            self.tracker._logger.log_metrics(metrics, step, *args, **kwargs)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> Any:
        with turn(self.tracker._logger_lock, _PATIENCE):
            return self.tracker._logger.log_hyperparams(*args, **kwargs)

    def log_graph(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        # A Trainer that got its logger after it was made lacks our callback, but calls this on every rank.
        callbacks.attach_late(model, self)
        return self.tracker._logger.log_graph(model, *args, **kwargs)

    def save(self) -> None:
        # If rows are being written just now, a save follows them.
        with turn(self.tracker._logger_lock, 0) as free:
            if free:
                self.tracker._logger.save()

    def finalize(self, *args: Any, **kwargs: Any) -> None:
        status = args[0] if args else kwargs.get("status")
        try:
            self.tracker._end("failed" if status == "failed" else "finished")
        finally:
            with turn(self.tracker._logger_lock, 0):
                self.tracker._logger.finalize(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.tracker._logger)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tracker._logger, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(WrappedLogger):
            vars(self)[name] = value
        else:
            setattr(self.tracker._logger, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self.tracker._logger, name)

    def __dir__(self) -> list[str]:
        return [*dir(self.tracker._logger), "tracker"]

    def __repr__(self) -> str:
        return f"trackmerge.wrap({self.tracker._logger!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return WrappedLogger, (self.tracker,)


def wrap_logger(logger: Any, config: Config) -> WrappedLogger:
    return logger if type(logger) is WrappedLogger else WrappedLogger(LoggerTracker(logger, config))
