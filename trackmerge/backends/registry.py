"""The list of backends, and the questions that the rest of trackmerge asks of it."""

from __future__ import annotations

import shlex

from trackmerge.backends.base import Backend
from trackmerge.backends.beside import SplitWriter
from trackmerge.backends.custom import CustomBackend
from trackmerge.backends.mlflow.backend import MlflowBackend
from trackmerge.backends.optional import SideRuns
from trackmerge.backends.tensorboard import TensorBoardBackend
from trackmerge.backends.wandb.backend import WandbBackend
from trackmerge.backends.writer import Writer
from trackmerge.model.manifest import Address, Manifest

BACKENDS: list[Backend] = [MlflowBackend(), WandbBackend(), TensorBoardBackend()]

# A tracker's own object may have a `write` method too, so this one is asked last.
_CUSTOM = CustomBackend()


def backend_for(thing: object) -> Backend | None:
    """The backend of an object that the user has given."""
    return next((backend for backend in (*BACKENDS, _CUSTOM) if backend.recognises(thing)), None)


def backend_named(name: str) -> Backend | None:
    return next((backend for backend in BACKENDS if backend.kind == name), None)


def backend_of(address: Address) -> Backend:
    """A kind that a later release wrote counts as a sink that cannot be reopened."""
    return backend_named(address.kind) or _CUSTOM


def writer_for(address: Address, manifest: Manifest, *, live: bool) -> Writer:
    """A writer in the sink's layout, for the hub or a command. `live` says that rank 0 is still running."""
    backend = backend_of(address)
    own = backend.writer(address, manifest, live=live)
    if address.layout == "keys" or len(own.parts) > 1 or not isinstance(backend, SideRuns):
        return own
    beside = backend.beside(own, manifest, live=live)
    return beside if address.layout == "beside" else SplitWriter(own, beside)


def run_makers() -> list[str]:
    """The choices of `trackmerge sync --to`."""
    return [backend.kind for backend in BACKENDS if backend.makes_runs]


def sync_command(address: Address, folder: str) -> str:
    """How to deliver later what this sink has not received."""
    replay = "" if backend_of(address).reopens else f" --to {run_makers()[0]}"
    return f"trackmerge sync {shlex.quote(folder)}{replay}"
