"""What the user gives to `wrap`, and how rank 0 opens it.

A target is one run, a *maker* (a callable that returns a run), a list of these, or None. After an elastic restart
the makers are called again, in an environment that makes them resume the same runs.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from trackmerge.backends import registry
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import GlobalRun
from trackmerge.journal.attempt import SUPERSEDED
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome
from trackmerge.wire.interpreter import STARTED_IN


class Packed(NamedTuple):
    """One target on its way to another process: its pickle, or the reason why it has none."""

    data: bytes = b""
    failure: str = ""


def is_single(thing: object) -> bool:
    return isinstance(thing, RunHandle | Address | Packed) or registry.backend_for(thing) is not None


def is_maker(thing: object) -> bool:
    return callable(thing) and not is_single(thing)


def is_list(thing: object) -> bool:
    return isinstance(thing, list | tuple) and not is_single(thing)


def parts(given: Any) -> list[Any]:
    """The single targets and callables in `given`. Anything that cannot be one raises."""
    if is_list(given):
        return [part for item in given for part in parts(item)]
    if given is None or is_single(given) or is_maker(given):
        return [] if given is None else [given]
    raise TypeError(
        f"trackmerge: cannot wrap {type(given).__name__!r}. Give a W&B or MLflow run, a SummaryWriter, an "
        "object with a write(rows) method, a list of these, or a callable that returns one."
    )


def each(given: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every part. A list in which nothing changes stays the same object."""
    if not is_list(given):
        return change(given)
    changed = [each(item, change) for item in given]
    return given if all(new is old for new, old in zip(changed, given, strict=True)) else changed


def handle_for(thing: Any, config: Config) -> RunHandle | None:
    """None for a run that records nothing."""
    if isinstance(thing, RunHandle):
        return thing
    if isinstance(thing, Address):
        return registry.backend_of(thing).reopen(thing, config)
    backend = registry.backend_for(thing)
    return backend.open(thing, config) if backend else None


class LateMaker:
    """A callable that is called later than `wrap`. Meanwhile the user's own calls may have started a run."""

    def __init__(self, maker: Callable[[], Any]) -> None:
        self.maker, self._before = maker, _current_runs()

    def __call__(self) -> Any:
        maker = self.maker
        for backend, run in _current_runs().items():
            if run is not self._before.get(backend):
                maker = functools.partial(backend.take_over, run, maker)
        return maker()


def _current_runs() -> dict[GlobalRun, Any]:
    backends = [backend for backend in registry.BACKENDS if isinstance(backend, GlobalRun)]
    return {backend: run for backend in backends if (run := backend.current_run()) is not None}


def watch_early(given: Any, config: Config, on_finish: Callable[[RunHandle, Outcome], None]) -> Any:
    """Prepares the targets of a tracker that cannot bind yet, since the user may use their run before it does."""

    def watched(thing: Any) -> Any:
        if is_maker(thing):
            return LateMaker(thing)
        backend = registry.backend_for(thing)
        if config.disabled or not (isinstance(backend, GlobalRun) and backend.intercepts_calls):
            return thing
        handle = backend.open(thing, config)
        if handle is None or handle.follower is None:
            return thing
        handle.follower.watch(functools.partial(on_finish, handle))
        return handle

    return each(given, watched)


class _ResumeNote(msgspec.Struct):
    """What rank 0 stores, so that the rank 0 after an elastic restart can resume its runs."""

    agent: str  # Identifies the torchrun process.
    runs: list[dict[str, str]]  # For each callable in turn, the variables that make it resume its run.
    folder: str = ""  # The journal's folder for that attempt.


class OpenedRuns:
    """The user's runs in rank 0. `wrapped` is what was given, with each maker replaced by its result."""

    def __init__(self, given: Any, config: Config, name: str) -> None:
        self.handles: list[RunHandle] = []
        self._config = config
        self._note_path = _note_path(config, name)
        note = self._read_note()
        self._earlier = note.runs if note else []
        if note and note.folder:
            with contextlib.suppress(OSError):
                # The earlier attempt's hub may still be running, and must not reopen the run.
                Path(note.folder, SUPERSEDED).touch()
        self._runs: list[dict[str, str]] = []
        self.wrapped = each(given, self._open)

    def leave_note(self, folder: Path) -> None:
        if self._note_path and any(self._runs):
            with contextlib.suppress(OSError):
                self._note_path.parent.mkdir(parents=True, exist_ok=True)
                self._note_path.write_bytes(
                    msgspec.json.encode(_ResumeNote(launcher_process(), self._runs, str(folder)))
                )

    def _open(self, given: Any, owned: bool = False) -> Any:
        if is_maker(given):
            return self._make(given)
        if not parts(given) or not (handle := handle_for(given, self._config)):
            return given
        # An adapter that builds its own handle says itself who ends the run.
        handle.address.owned |= owned and handle is not given
        handle.address.layout = registry.backend_of(handle.address).layout(handle.address, self._config)
        self.handles.append(handle)
        return handle.wrapped

    def _make(self, maker: Any) -> Any:
        number, known = len(self._runs), len(self.handles)
        self._runs.append({})
        with _environment(self._earlier[number] if number < len(self._earlier) else {}):
            made = each(maker(), lambda thing: self._open(thing, owned=True))
        for handle in self.handles[known:]:
            backend = registry.backend_of(handle.address)
            if isinstance(backend, GlobalRun):
                self._runs[number].update(backend.resume_variables(handle.address))
        return made

    def _read_note(self) -> _ResumeNote | None:
        try:
            note = (
                msgspec.json.decode(self._note_path.read_bytes(), type=_ResumeNote)
                if self._note_path
                else None
            )
        except (OSError, ValueError):
            return None
        # A change of membership restarts the workers without counting a restart, but under the same agent.
        # Another agent's note counts only where rank 0 can move, which it cannot under static rendezvous.
        env = os.environ
        restarted = (
            env.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and env.get("TORCHELASTIC_RUN_ID") != "none"
        )
        return note if note and (restarted or note.agent == launcher_process()) else None

    def forget(self) -> None:
        """Removes the note, unless restarts are allowed: another rank may still fail, and restart rank 0."""
        if self._note_path and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
            with contextlib.suppress(OSError):
                self._note_path.unlink()


def journal_root(config: Config) -> Path:
    try:
        return Path(os.environ.get(STARTED_IN, ""), config.dir).absolute()
    except OSError:  # The working folder has been deleted.
        return Path(tempfile.gettempdir(), f"trackmerge-journals-{os.getuid()}")


def launcher_process() -> str:
    """The torchrun process above this one. In containers its process id is the same for every job."""
    import psutil

    try:
        return f"{os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"
    except psutil.Error:
        return os.urandom(8).hex()


def _note_path(config: Config, name: str) -> Path | None:
    env = os.environ
    job = env.get("TORCHELASTIC_RUN_ID")
    if job is None:
        return None
    if job == "none":  # Static rendezvous has no id, but its address stays the same.
        job = f"{env.get('MASTER_ADDR')}:{env.get('MASTER_PORT')}"
    return journal_root(config) / f".resume-{hashlib.sha256(os.fsencode(f'{job} {name}')).hexdigest()[:16]}"


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
