"""What every writer to a W&B run does: it opens the run, defines the keys that we add, and sends system metrics."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from trackmerge.backends.wandb import private, system
from trackmerge.backends.wandb.channel import Channel
from trackmerge.backends.wandb.definitions import Definition, Definitions, can_define
from trackmerge.backends.writer import Fault, Writer
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome, Scope, Series, SeriesRow
from trackmerge.model.redaction import keep_secret
from trackmerge.model.run_calls import RunCall

EXIT_CODES = {"finished": 0, "failed": 1, "killed": 143}
_RESERVED = frozenset(("", "_step", "_runtime", "_timestamp", "_wandb"))
# They describe the job's own run, and would make W&B open another or rewind this one.
OF_THE_JOB = (
    "WANDB_LAUNCH",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
)
_MEDIA = re.compile(rb'"media/(?:[^"\\]|\\.)+"')  # A path in a call's JSON.
_loading = threading.Lock()


class WandbWriter(Writer):
    """Attaches to the live run. With `resume`, which is for when rank 0 is gone, it reopens the run instead.

    Resuming replaces all of a run's definitions, so each writer repeats those that earlier ones have made.
    """

    def __init__(
        self,
        address: Address,
        started: float,
        *,
        run: Any = None,
        resume: bool = False,
        guard: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        super().__init__(address)
        self._started, self._run, self._resume, self._guard = started, run, resume, guard
        # Rank 0's `.wandb` file, beside which its media are.
        self.media_file = address.options.get("file", "")
        self._has_own_folder = resume
        self._theirs, self._theirs_text = Definitions(), ""
        self._lines: dict[Series, tuple[str, str]] = {}  # Each one's name and axis.
        self._defined: dict[str, Definition] = {}
        self._earlier: dict[str, Definition] = {}
        self._hidden: set[str] = set()
        self._memory: bytes | None = None
        self._prepared = self._stale = False
        self._defining = threading.RLock()

    @property
    def run(self) -> Any:
        with _loading:
            if self._run is None:
                self._run = self._open()
        return self._run

    def name(self, series: Series) -> str:
        name = super().name(series)
        return keys.ASIDE + name if name in _RESERVED else name

    def axis_of(self, series: Series) -> str:
        """The series of a key follow that key's own axis. The result is empty for W&B's `_step`."""
        with self._defining:
            self._follow_definitions()
            key = series.key
            if key.sampled:
                return keys.SECONDS_AXIS
            own = self._theirs.of(key.name).axis if key.scope == Scope.USER else ""
            return own or self._usual_axis(key.name if key.scope == Scope.USER else "")

    def prepare(self) -> None:
        if not self._resume:
            with self._guard():
                self._catch_up()

    def hide(self, series: Series) -> None:
        """Keeps W&B from making a chart for it."""
        with self._defining:
            if self.name(series) not in self._hidden:
                self._hidden.add(self.name(series))
                self._define_line(series)

    def judge(self, error: Exception) -> Fault:
        # A service that is dying drops its connections before it stops taking new ones.
        if not self._resume and (private.is_hang_up(error) or not private.service_is_up()):
            return Fault.SEVERED
        lasting = isinstance(error, ImportError) or type(error).__name__ in (
            "UsageError",
            "AuthenticationError",
        )
        return Fault.LASTING if lasting else Fault.PASSING

    def authorise(self, credentials: dict[str, str]) -> None:
        """The saved view and a rescue take the key from this process, which is ours alone."""
        keep_secret(credentials.values())
        os.environ.update(credentials)

    def memory(self) -> bytes:
        with self._defining:
            self._memory = self._memory or msgspec.json.encode({**self._earlier, **self._defined})
            return self._memory

    def recall(self, memory: bytes) -> None:
        self._earlier = msgspec.json.decode(memory, type=dict[str, Definition])
        self._hidden = {name for name, earlier in self._earlier.items() if earlier.hidden}

    def announce(self, finding: Finding) -> None:
        if finding.rank is not None and finding.is_news:
            self.run.alert(title=finding.title[:63], text=finding.text[:4000], level="WARN")
            self.run.status()

    def close(self, outcome: Outcome) -> None:
        if self._resume and self._run is not None:
            with private.keeping_resume_file(self.address.options.get("folder", ".")):
                self._run.finish(exit_code=EXIT_CODES[outcome])

    def _usual_axis(self, name: str) -> str:
        """For a key of the user's that they have given no axis, or with no name for one of ours."""
        raise NotImplementedError

    def _define_theirs(self, name: str) -> None:
        """Called for each key of the user's, before its first value and when the definitions have changed."""
        raise NotImplementedError

    def _line(self, series: Series) -> tuple[str, str]:
        return self._lines.get(series) or self._define_line(series)

    def _define_line(self, series: Series) -> tuple[str, str]:
        """Defines a series of ours by its exact name, because W&B picks among overlapping globs at random."""
        with self._defining:
            name, axis = self.name(series), self.axis_of(series)
            if series.is_users and name == series.key.name:
                self._define_theirs(name)
            else:
                self._define(name, Definition(axis, hidden=name in self._hidden))
            self._lines[series] = name, axis
            return name, axis

    def _define(self, name: str, definition: Definition) -> None:
        if self._defined.get(name) != definition and can_define(name):
            definition.apply(self.run, name, overwrite=True)
            self._defined[name], self._memory = definition, None

    def _send_call(self, call: RunCall, step: int | None = None, aside: Container[str] = ()) -> None:
        if self.media_file and self._has_own_folder:
            self._copy_media(call)
        Channel(self.run).send(call.payload, step, aside=aside)

    def _copy_media(self, call: RunCall) -> None:
        """Rank 0 has saved the call's media in its own folder. A run that has another folder needs a copy."""
        theirs, ours = Path(self.media_file).parent / "files", Path(self.run.dir)
        for name in _MEDIA.findall(call.payload):
            source, copy = (folder / json.loads(name) for folder in (theirs, ours))
            if source.is_file() and not copy.exists() and ".." not in source.parts[len(theirs.parts) :]:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
                self.run.save(glob.escape(str(copy)), base_path=str(ours), policy="now")

    def _send_stats(self, rows: list[SeriesRow]) -> None:
        if rows and not private.missing(self.run):
            way, prefix = Channel(self.run), self.address.options.get("label_prefix", "")
            for row in rows:
                way.send_stats(row.time, system.named(row, prefix))

    def _follow_definitions(self) -> None:
        if (text := self.address.options.get("definitions", "{}")) != self._theirs_text:
            self._theirs, self._theirs_text = msgspec.json.decode(text, type=Definitions), text
            self._stale = True

    def _catch_up(self) -> None:
        with self._defining:
            self._follow_definitions()
            if not self._prepared:
                self._define_earlier()
                self._prepared = True
            if self._stale:
                for series in list(self._lines):
                    self._define_line(series)
                self._stale = False

    def _define_earlier(self) -> None:
        if self._resume:
            for name, definition in (*self._theirs.globs.items(), *self._theirs.exact.items()):
                definition.apply(self.run, name, overwrite=True)
        for axis in (keys.STEP_AXIS, keys.SECONDS_AXIS):
            self._define(axis, Definition(hidden=True))
        for name, definition in self._earlier.items():
            # What the user has defined in this attempt stands.
            if self._resume or name not in self._theirs.exact:
                self._define(name, definition)

    def _open(self) -> Any:
        if self._resume:
            for name in (private.SERVICE, *OF_THE_JOB):
                os.environ.pop(name, None)
            return self._init(self.address.run)
        # An attached run takes its folder from this process, which is ours alone.
        os.environ["WANDB_DIR"] = self.address.options["folder"]
        run = private.attach(self.address.run, self.address.options["folder"])
        private.silence()  # Or it would warn that a second process gives steps, which we do in rank 0's place.
        return run

    def _init(self, run_id: str, *, symlink: bool = True, **description: Any) -> Any:
        """Opens a run in the project and folder of the address, or resumes it."""
        import wandb

        options = self.address.options
        extra = {"base_url": options["base_url"]} if options.get("base_url") else {}
        with private.keeping_resume_file(options.get("folder", ".")):
            return wandb.init(
                id=run_id,
                project=options.get("project") or None,
                entity=options.get("entity") or None,
                dir=options["folder"] if os.path.isdir(options.get("folder", "")) else None,
                mode="offline" if options.get("offline") else None,
                resume=None if options.get("offline") else "allow",
                settings=private.quiet_settings(symlink=symlink, **extra),
                reinit="create_new",
                **description,
            )
