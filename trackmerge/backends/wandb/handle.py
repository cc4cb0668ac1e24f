"""The user's W&B run in rank 0."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from trackmerge.backends.handle import Ending, FrameworkCall, RunHandle, is_media
from trackmerge.backends.wandb import private
from trackmerge.backends.wandb.interceptor import Interceptor
from trackmerge.backends.wandb.writer import EXIT_CODES, WandbWriter
from trackmerge.backends.writer import Writer
from trackmerge.model import keys
from trackmerge.model.frames import AxisNote
from trackmerge.model.manifest import Address
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome, SeriesRow
from trackmerge.model.redaction import printable

_once = Once()


class WandbHandle(RunHandle):
    """It is its own `CallFollower`. A framework gives the `axis` on which it logs its steps."""

    def __init__(self, run: Any, *, axis: str = keys.STEP_AXIS) -> None:
        super().__init__(run, address_of(run, axis))
        self.follower = self
        self._key = run.settings.api_key
        self._calls: Interceptor | None = None
        self._told_version = -1
        self._unhook: Callable[[], None] = lambda: None
        self._finished = self._released = False

    def watch(self, on_finish: Callable[[Outcome], None]) -> None:
        def finishing(exit_code: int | None = None) -> None:
            if self._calls and not self._finished:
                self._calls.commit()
            if not (self._finished or self._released):
                self._finished = True
                on_finish("failed" if exit_code else "finished")
                self._restore()
            self._finished = True

        self._calls = self._calls or self._intercept()
        self._tell_definitions()
        self._unhook()
        self._unhook = private.before_finish(self.wrapped, finishing)

    def follow_logs(self, correct: Callable[[AxisNote], None]) -> bool:
        if self._calls:
            self._calls.shadow.correct = correct
        return self._calls is not None

    def observe_log(self, names: tuple[str, ...], values: Sequence[Any], step: int | None) -> AxisNote | None:
        if self._calls is None or self._finished:
            return None
        with self._calls.lock:
            return self._calls.shadow.tracker_call(names, values, step)

    def observe_framework(self, call: FrameworkCall) -> AxisNote | None:
        if self._calls is None or self._finished:
            return None
        commit = (call.options or {}).get(self.address.kind, {}).get("commit")
        with self._calls.lock:
            return self._calls.shadow.framework_call(call.numbers, call.step, commit, has_more=call.has_more)

    def tend(self) -> None:
        self._tell_definitions()
        self.address.name = _name_of(self.wrapped)
        if self._calls and not self._finished:
            with contextlib.suppress(ConnectionError):  # The hub meets the same, and deals with it.
                self._calls.tend()

    def credentials(self, *, fresh: bool = False) -> dict[str, str]:
        return {"WANDB_API_KEY": self._key} if self._key else {}

    def relaying(self) -> AbstractContextManager[None]:
        return self._calls.relaying() if self._calls else contextlib.nullcontext()

    def local_writer(self) -> Writer:
        return WandbWriter(self.address, time.time(), run=self.wrapped, guard=self._unobserved)

    def takes(self, value: object) -> bool:
        return is_media(value) and not type(value).__module__.startswith(("mlflow.", "PIL."))

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        if self._calls is None:
            self.wrapped.log({key: value}, step=step, commit=False)
            return
        with self._calls.relaying(step):
            self.wrapped.log({key: value}, commit=False)

    def log_directly(self, rows: list[SeriesRow], step: int | None) -> None:
        self.wrapped.log({series.key.name: v for row in rows for series, v in row.values.items()}, step=step)

    def release(self, ending: Ending) -> None:
        """The interceptor stays: W&B's counter is far ahead by now, so a later `step=` would be discarded."""
        if self._finished or self._released:
            return
        self._released = True
        if not private.service_is_up():
            return  # A signal has ended it too. The hub has reopened the run.
        if self._calls:
            self._calls.shadow.correct = lambda note: None
        self._restore()
        # At exit W&B's own hook follows, and it alone knows the exit code.
        # Its service dies with this process, and stores its last rows only if the run is finished.
        if (self.address.owned or ending.dying) and not ending.at_exit:
            self.wrapped.finish(exit_code=EXIT_CODES[ending.outcome])

    def _intercept(self) -> Interceptor | None:
        try:
            return Interceptor.of(self.wrapped, self.address.options["axis"], self.address.options["folder"])
        except AttributeError as error:
            _once.warn(
                "this version of wandb hides its calls (%s). Merged values arrive, but W&B discards your own calls "
                "that give a step. Log those with the tracker, or upgrade trackmerge.",
                error,
            )
            return None

    def _unobserved(self) -> AbstractContextManager[None]:
        return self._calls.unobserved() if self._calls else contextlib.nullcontext()

    def _tell_definitions(self) -> None:
        if self._calls and (shadow := self._calls.shadow).version != self._told_version:
            # The encoder holds Python's lock throughout, so it needs none of ours.
            self._told_version = shadow.version
            self.address.options["definitions"] = msgspec.json.encode(shadow.definitions).decode()

    def _restore(self) -> None:
        if self._calls:
            self._calls.restore()


def _name_of(run: Any) -> str:
    return printable(run.name or "")


def address_of(run: Any, axis: str = keys.STEP_AXIS) -> Address:
    settings = run.settings
    options = {
        "axis": axis,
        "project": run.project or "",
        "entity": run.entity or "",
        "folder": os.path.abspath(settings.root_dir or "."),
        "base_url": settings.base_url or "",
        "offline": "1" if settings.mode in ("offline", "dryrun") else "",
    }
    return Address("wandb", "W&B", run.id, options, name=_name_of(run))
