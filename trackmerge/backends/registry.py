"""The list of backends, and the questions that the rest of trackmerge asks of it."""

from __future__ import annotations

import shlex
from typing import Any

from trackmerge.backends.base import Backend, Framework
from trackmerge.backends.beside import SplitWriter
from trackmerge.backends.custom import CustomBackend
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.mlflow.backend import MlflowBackend
from trackmerge.backends.tensorboard import TensorBoardBackend
from trackmerge.backends.wandb.backend import WandbBackend
from trackmerge.backends.writer import Writer
from trackmerge.model.manifest import Address, Manifest

BACKENDS: list[Backend] = [MlflowBackend(), WandbBackend(), TensorBoardBackend()]

# A tracker's own object may have a `write` method too, so this one is asked last.
_CUSTOM = CustomBackend()
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "transformers.", "accelerate.")


def backend_for(thing: object) -> Backend | None:
    """The backend of an object that the user has given."""
    return next((backend for backend in (*BACKENDS, _CUSTOM) if backend.recognises(thing)), None)


def backend_named(name: str) -> Backend | None:
    return next((backend for backend in BACKENDS if backend.kind == name), None)


def backend_of(address: Address) -> Backend:
    """A kind that a later release wrote counts as a sink that cannot be reopened."""
    return backend_named(address.kind) or _CUSTOM


def writer_for(address: Address, manifest: Manifest, *, live: bool) -> Writer:
    """For a process that is ours alone, in the sink's layout. `live` says that rank 0 is still running."""
    backend = backend_of(address)
    own = backend.writer(address, manifest, live=live)
    if address.layout == "beside":
        return backend.beside(own, manifest, live=live)
    return SplitWriter(own, backend.beside(own, manifest, live=live)) if address.layout == "runs" else own


def current_runs() -> dict[Backend, Any]:
    return {backend: run for backend in BACKENDS if (run := backend.current_run()) is not None}


def run_makers() -> list[str]:
    """The choices of `trackmerge sync --to`."""
    return [backend.kind for backend in BACKENDS if backend.makes_runs]


def sync_command(address: Address, folder: str) -> str:
    """How to deliver later what this sink has not received."""
    replay = "" if backend_of(address).reopens else f" --to {run_makers()[0]}"
    return f"trackmerge sync {shlex.quote(folder)}{replay}"


def backend_of_class(logger_class: type | None) -> Backend | None:
    """The backend to which exactly this class of a framework writes."""
    if logger_class is None or not logger_class.__module__.startswith(_FRAMEWORKS):
        return None
    return next((backend for backend in BACKENDS if logger_class.__name__ in backend.loggers), None)


def backend_under(logger: object) -> Backend | None:
    """The backend of a framework's stock logger, or of a subclass of one."""
    return next(filter(None, map(backend_of_class, type(logger).__mro__)), None)


def run_under(logger: Any, framework: Framework) -> RunHandle | None:
    backend = backend_under(logger)
    return backend.run_under(logger, framework) if backend else None


def run_shown_by(logger: object, attribute: str, framework: Framework, name: str = "") -> RunHandle | None:
    """The run that a user's own logger shows there, if calls on it need our care.

    Where it shows none, a logger that declares a backend's `name` is taken to write to that one's current run.
    """
    try:
        run = getattr(logger, attribute)
    except Exception:
        run = None  # The frameworks never ask for it, so it need not work.
    declared = backend_named(name)
    for candidate in (run, declared and declared.current_run()):
        if (backend := backend_for(candidate)) and backend.intercepts_calls:
            return backend.open(candidate, framework.config)
    return None
