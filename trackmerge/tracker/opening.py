"""Opens what the user wrapped, on rank 0. After an elastic restart it opens the same run again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec

from trackmerge.backends import registry
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import GlobalRun
from trackmerge.journal.attempt import SUPERSEDED
from trackmerge.model.config import Config
from trackmerge.tracker import targets


class _Note(msgspec.Struct):
    """What rank 0 leaves for its successor after an elastic restart."""

    agent: str
    runs: list[dict[str, str]]  # For each callable in turn, the variables that make it resume its run.
    folder: str = ""  # The attempt's, quoted as in a URL, since it need not be UTF-8.


class OpenedRuns:
    """`wrapped` has the shape of what was given, with each callable replaced by its result."""

    def __init__(self, given: Any, config: Config, name: str) -> None:
        self.handles: list[RunHandle] = []
        self._config = config
        self._note_path = _note_path(config, name)
        note = self._read_note()
        self._earlier = note.runs if note else []
        if note and note.folder:
            with contextlib.suppress(OSError):
                # Its hub may be about to reopen the run.
                Path(os.fsdecode(unquote_to_bytes(note.folder)), SUPERSEDED).touch()
        self._runs: list[dict[str, str]] = []
        self.wrapped = targets.each(given, self._open)

    def leave_note(self, folder: Path) -> None:
        if self._note_path and any(self._runs):
            with contextlib.suppress(OSError):
                self._note_path.parent.mkdir(parents=True, exist_ok=True)
                self._note_path.write_bytes(
                    msgspec.json.encode(_Note(_agent(), self._runs, quote(bytes(folder))))
                )

    def _open(self, given: Any, owned: bool = False) -> Any:
        if targets.is_maker(given):
            return self._make(given)
        if not targets.parts(given) or not (handle := targets.handle_for(given, self._config)):
            return given
        # An adapter that builds its own handle says itself who ends the run.
        handle.address.owned |= owned and handle is not given
        handle.address.layout = registry.backend_of(handle.address).layout(handle.address, self._config)
        self.handles.append(handle)
        return handle.wrapped

    def _make(self, maker: Any) -> Any:
        turn, known = len(self._runs), len(self.handles)
        self._runs.append({})
        with _environment(self._earlier[turn] if turn < len(self._earlier) else {}):
            made = targets.each(maker(), lambda thing: self._open(thing, owned=True))
        for handle in self.handles[known:]:
            backend = registry.backend_of(handle.address)
            if isinstance(backend, GlobalRun):
                self._runs[turn].update(backend.resume_variables(handle.address))
        return made

    def _read_note(self) -> _Note | None:
        try:
            note = msgspec.json.decode(self._note_path.read_bytes(), type=_Note) if self._note_path else None
        except (OSError, ValueError):
            return None
        # A change of membership restarts the workers without counting a restart, but under the same agent.
        # Another agent's note counts only where rank 0 can move, which it cannot under static rendezvous.
        env = os.environ
        restarted = (
            env.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and env.get("TORCHELASTIC_RUN_ID") != "none"
        )
        return note if note and (restarted or note.agent == _agent()) else None

    def forget(self) -> None:
        """Rank 0 is done. If restarts are allowed, another rank may still fail and bring it back."""
        if self._note_path and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
            with contextlib.suppress(OSError):
                self._note_path.unlink()


def journal_root(config: Config) -> Path:
    try:
        return Path(config.dir).absolute()
    except OSError:  # The working folder has been deleted.
        return Path(tempfile.gettempdir(), f"trackmerge-journals-{os.getuid()}")


def _agent() -> str:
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
