"""The logger that `wrap` returns.

Each logger of a list has its own tracker and hub, since loggers differ in prefix and legal characters.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import wrapt

from trackmerge.integrations.lightning import callbacks
from trackmerge.integrations.lightning.adapter import LoggerAdapter
from trackmerge.integrations.relay import split, try_lock
from trackmerge.model.config import Config
from trackmerge.tracker.tracker import Tracker

_LOCK_TIMEOUT = 5.0


class WrappedLogger(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """Merges the numbers given to `log_metrics`, and is the original logger in every other respect.

    It reports the original's class, because the Trainer and many callbacks choose what to do by `isinstance`.
    """

    def __init__(self, adapter: LoggerAdapter) -> None:
        super().__init__(adapter.logger)
        self._self_adapter = adapter  # wrapt keeps attributes with this prefix on the proxy.

    @property
    def tracker(self) -> Tracker:
        return self._self_adapter.tracker

    def log_metrics(
        self, metrics: Mapping[str, Any], step: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        adapter = self._self_adapter
        # Further arguments are a subclass's own, and cannot follow a value through the merge.
        if not (args or kwargs) and adapter.accepts_step(step) and adapter.merges():
            numbers, metrics = split(metrics)
            adapter.log_numbers(numbers, step, has_more=bool(metrics))
            if not metrics:
                return
        with try_lock(self._self_adapter.logger_lock, _LOCK_TIMEOUT):
            self.__wrapped__.log_metrics(metrics, step, *args, **kwargs)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> Any:
        with try_lock(self._self_adapter.logger_lock, _LOCK_TIMEOUT):
            return self.__wrapped__.log_hyperparams(*args, **kwargs)

    def log_graph(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        # A Trainer that got its logger after it was made lacks our callback, but calls this on every rank.
        callbacks.attach_late(model, self._self_adapter)
        return self.__wrapped__.log_graph(model, *args, **kwargs)

    def save(self) -> None:
        # If rows are being written just now, a save follows them.
        with try_lock(self._self_adapter.logger_lock, 0) as free:
            if free:
                self.__wrapped__.save()

    def finalize(self, *args: Any, **kwargs: Any) -> None:
        status = args[0] if args else kwargs.get("status")
        try:
            self._self_adapter.end_stage("failed" if status == "failed" else "finished")
        finally:
            with try_lock(self._self_adapter.logger_lock, 0):
                self.__wrapped__.finalize(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), "tracker"]

    def __repr__(self) -> str:
        return f"trackmerge.wrap({self.__wrapped__!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return WrappedLogger, (self._self_adapter,)

    def __copy__(self) -> WrappedLogger:
        return WrappedLogger(self._self_adapter)

    def __deepcopy__(self, memo: dict[int, Any]) -> WrappedLogger:
        return self.__copy__()


def wrap_logger(logger: Any, config: Config) -> WrappedLogger:
    return logger if type(logger) is WrappedLogger else WrappedLogger(LoggerAdapter(logger, config))
