"""Finds the backend and the run behind a framework's logger."""

from __future__ import annotations

from trackmerge.backends import registry
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import Framework, GlobalRun, StockLoggers

_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "transformers.", "accelerate.")


def backends() -> list[StockLoggers]:
    """The backends for which a framework ships a logger."""
    return [backend for backend in registry.BACKENDS if isinstance(backend, StockLoggers)]


def backend_of_class(logger_class: type | None) -> StockLoggers | None:
    """The backend to which exactly this class of a framework writes."""
    if logger_class is None or not logger_class.__module__.startswith(_FRAMEWORKS):
        return None
    return next((backend for backend in backends() if logger_class.__name__ in backend.loggers), None)


def backend_under(logger: object) -> StockLoggers | None:
    """The backend of a framework's stock logger, or of a subclass of one."""
    return next(filter(None, map(backend_of_class, type(logger).__mro__)), None)


def run_under(logger: object, framework: Framework) -> RunHandle | None:
    """The run of a stock logger, or of a subclass of one."""
    backend = backend_under(logger)
    return backend.run_under(logger, framework) if backend else None


def run_shown_by(logger: object, attribute: str, framework: Framework, name: str = "") -> RunHandle | None:
    """The run in that attribute of a user's own logger, if its backend has to intercept the calls on it.

    If the attribute holds no run, a logger that has a backend's `name` is taken to write to its current run.
    """
    try:
        run = getattr(logger, attribute)
    except Exception:
        run = None  # The frameworks never ask for it, so it need not work.
    named = registry.backend_named(name)
    current = named.current_run() if isinstance(named, GlobalRun) else None
    for candidate in (run, current):
        backend = registry.backend_for(candidate)
        if isinstance(backend, GlobalRun) and backend.intercepts_calls:
            return backend.open(candidate, framework.config)
    return None
