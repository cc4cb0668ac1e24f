"""Writes rows to a W&B run against axes of their own, since `_step` only counts them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from trackmerge.backends.wandb import private
from trackmerge.backends.wandb.definitions import CALL, Definition, Definitions, can_define
from trackmerge.backends.writer import Fault, Writer
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome, Scope, Series, SeriesRow
from trackmerge.model.redaction import keep_secret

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
        self._theirs, self._theirs_text = Definitions(), ""
        self._lines: dict[Series, tuple[str, str]] = {}  # Each one's name and axis.
        self._defined: dict[str, Definition] = {}
        self._earlier: dict[str, Definition] = {}
        self._hidden: set[str] = set()
        self._newest: dict[str, float] = {}  # Of each merged key that is an axis.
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
        """The series of a key follow that key's own axis."""
        with self._defining:
            self._follow_definitions()
            key, usual = series.key, self.address.options["axis"]
            if series.is_users:
                return self._theirs.wanted(key.name).axis
            own = self._theirs.theirs(key.name).axis if key.scope == Scope.USER else ""
            return keys.SECONDS_AXIS if key.sampled else own or usual

    def prepare(self) -> None:
        if not self._resume:
            with self._guard():
                self._catch_up()

    def write(self, rows: list[SeriesRow]) -> None:
        with self._guard():
            self._catch_up()
            for row in _by_call(rows):
                self.run.log(self._encode(row))
            self._restore_axes(rows)
        # `log` only queues. Once this round trip is back, W&B's own service has the rows.
        self.run.status()

    def hide(self, series: Series) -> None:
        """Keeps W&B from making a chart for it."""
        with self._defining:
            if self.name(series) not in self._hidden:
                self._hidden.add(self.name(series))
                self._line(series)

    def judge(self, error: Exception) -> Fault:
        # A service that is dying drops its connections before it stops taking new ones.
        if not self._resume and (isinstance(error, ConnectionError) or not private.service_is_up()):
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
            self._follow_definitions()
            if self._memory is None:
                theirs = {
                    name: self._theirs.wanted(name) for name in (*self._theirs.exact, *self._theirs.placed)
                }
                self._memory = msgspec.json.encode({**self._earlier, **self._defined, **theirs})
            return self._memory

    def recall(self, memory: bytes) -> None:
        self._earlier = msgspec.json.decode(memory, type=dict[str, Definition])
        self._hidden = {name for name, earlier in self._earlier.items() if earlier.hidden}

    def announce(self, finding: Finding) -> None:
        if finding.rank is not None:
            self.run.alert(title=finding.title[:63], text=finding.text[:4000], level="WARN")
            self.run.status()

    def close(self, outcome: Outcome) -> None:
        if self._resume and self._run is not None:
            with private.keeping_resume_file(self.address.options.get("folder", ".")):
                self._run.finish(exit_code=EXIT_CODES[outcome])

    def _restore_axes(self, rows: list[SeriesRow]) -> None:
        """A thinned row comes late, with an old value of its axis. The summary should show the newest."""
        axes, stale = self._theirs.axes(), set[str]()
        for row in rows if axes else ():
            logged = {
                s.key.name: value for s, value in row.values.items() if s.is_users and s.key.name in axes
            }
            self._newest.update(logged)
            stale = (stale | row.axes.keys()) - logged.keys()
        for axis in stale & self._newest.keys():
            if not self._theirs.theirs(axis).summary:
                self.run.summary[axis] = self._newest[axis]

    def _encode(self, row: SeriesRow) -> dict[str, float]:
        own_axis = self.address.options["axis"]
        if row.step is None:
            places: dict[str, float] = {keys.SECONDS_AXIS: max(row.time - self._started, 0.0)}
        else:
            places = {own_axis: row.step, keys.STEP_AXIS: row.step, **row.axes}
        encoded = {} if row.step is None else {own_axis: places[own_axis]}
        values = {}
        for series, value in row.values.items():
            name, axis = self._lines.get(series) or self._line(series)
            values[name] = value
            if series.is_users and row.axes:  # Its call had these, whatever has been defined since.
                encoded.update(row.axes)
            if axis in places:
                encoded[axis] = places[axis]
        encoded.pop(CALL, None)
        return {**encoded, **values, "_timestamp": row.time}

    def _line(self, series: Series) -> tuple[str, str]:
        """Defines the series by exact name, because W&B picks among overlapping globs at random."""
        with self._defining:
            name, key = self.name(series), series.key
            if series.is_users and name == key.name:
                wanted = self._theirs.wanted(name)
                if name in self._theirs.placed:
                    self._defined.pop(name, None)  # It is rank 0's to define.
                elif name in self._defined or not self._theirs.theirs(name).axis:
                    self._define(name, wanted)
            else:
                sync = key.scope == Scope.USER and self._theirs.wanted(key.name).sync
                self._define(name, wanted := Definition(self.axis_of(series), sync, name in self._hidden))
            self._lines[series] = name, wanted.axis
            return name, wanted.axis

    def _define(self, name: str, definition: Definition) -> None:
        if self._defined.get(name) != definition and can_define(name):
            if name != self.address.options["axis"] or name == keys.STEP_AXIS:
                definition.apply(self.run, name, overwrite=name in self._defined)
            self._defined[name], self._memory = definition, None

    def _follow_definitions(self) -> None:
        if (text := self.address.options.get("definitions", "{}")) != self._theirs_text:
            self._theirs, self._theirs_text = msgspec.json.decode(text, type=Definitions), text
            self._memory, self._stale = None, True

    def _catch_up(self) -> None:
        with self._defining:
            self._follow_definitions()
            if not self._prepared:
                self._define_earlier()
                self._prepared = True
            if self._stale:
                for series in list(self._lines):
                    self._line(series)
                self._stale = False

    def _define_earlier(self) -> None:
        for axis in (keys.STEP_AXIS, keys.SECONDS_AXIS):
            self._define(axis, Definition(hidden=True))
        for name, definition in self._earlier.items():
            # What rank 0 has defined in this attempt stands.
            if self._resume or not (name in self._theirs.exact or name in self._theirs.placed):
                self._define(name, definition)
        if self._resume:
            for glob, definition in self._theirs.globs.items():
                definition.apply(self.run, glob, overwrite=True)
            for name in (*self._theirs.exact, *self._theirs.placed):
                self._define(name, self._theirs.wanted(name))

    def _open(self) -> Any:
        if self._resume:
            for name in (private.SERVICE, *OF_THE_JOB):
                os.environ.pop(name, None)
            return self._init(self.address.run)
        # An attached run takes its folder from this process, which is ours alone.
        os.environ["WANDB_DIR"] = self.address.options["folder"]
        return private.attach(self.address.run, self.address.options["folder"])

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
                reinit="create_new" if private.takes_several_runs() else None,
                **description,
            )


def _by_call(rows: list[SeriesRow]) -> list[SeriesRow]:
    """Joins the rows that hold parts of one call."""
    joined: list[SeriesRow] = []
    latest: dict[float, SeriesRow] = {}
    for row in rows:
        earlier = latest.get(row.axes[CALL]) if CALL in row.axes else None
        if earlier and earlier.values.keys().isdisjoint(row.values):
            earlier.values.update(row.values)
            continue
        joined.append(SeriesRow(row.step, row.time, dict(row.values), row.axes))
        if CALL in row.axes:
            latest[row.axes[CALL]] = joined[-1]
    return joined
