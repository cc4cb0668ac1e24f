"""The user's W&B run in rank 0."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

import msgspec

from trackmerge.backends.handle import Ending, FrameworkCall, RunHandle, is_media
from trackmerge.backends.wandb import channel, private
from trackmerge.backends.wandb.interceptor import Interceptor, read_order
from trackmerge.backends.wandb.ordered_writer import OrderedWriter, Through
from trackmerge.backends.wandb.writer import EXIT_CODES
from trackmerge.backends.writer import Writer
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address, Volume
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome, SeriesRow
from trackmerge.model.redaction import printable
from trackmerge.model.run_calls import CallQueue, Order, Queued, RunCall

_OUR_LABELS = re.compile(r"(node|rank)_\d+(_gpu_\d+)?|mean|min|max")
_once = Once()


class WandbHandle(RunHandle):
    """It is its own `CallFollower`. A framework that gives no `step=` has an `axis` on which it logs its steps."""

    has_exit_hook = True

    def __init__(self, run: Any, config: Config, *, axis: str = "") -> None:
        if run.settings.mode == "shared" or run.settings.sync_tensorboard:
            axis = axis or keys.STEP_AXIS  # W&B ignores `step=` in such a run.
        super().__init__(run, address_of(run, config, axis))
        self.follower = self
        self._key, self._axis = run.settings.api_key, axis
        self._calls: Interceptor | None = None
        self._queue: CallQueue | None = None
        self._told_version = -1
        self._unhook: Callable[[], None] = lambda: None
        self._finished = self._released = self._is_relayed = self._has_media = False

    def watch(self, on_finish: Callable[[Outcome], None]) -> None:
        def finishing(exit_code: int | None = None) -> None:
            if not (self._finished or self._released):
                self._finished = True
                on_finish("failed" if exit_code else "finished")
                self.end_queueing()
            self._finished = True

        self._calls = self._calls or self._intercept()
        self._tell_definitions()
        self._unhook()
        self._unhook = private.before_finish(self.wrapped, finishing)

    def begin_queueing(self, queue: CallQueue, drain: Callable[[], None]) -> Order:
        if self._calls:
            self._queue, order = queue, self._calls.begin(queue, self._axis, drain)
            self.address.options["file"] = str(self._calls.channel.file(self.address.options["folder"]) or "")
        else:
            order = msgspec.structs.replace(read_order(self.wrapped, self._axis), has_calls=False)
        self.address.order = msgspec.structs.replace(order, has_companion=not self._is_relayed)
        return self.address.order

    def queue_log(
        self, time: float, step: int | None, framework: FrameworkCall | None, *, has_numbers: bool
    ) -> Queued | None:
        has_media, self._has_media = self._has_media, False
        if self._calls is None or self._queue is None or not (has_numbers or has_media or framework):
            return None
        call = RunCall("tracker", time, at=step)
        if framework:
            commit = (framework.options or {}).get(self.address.kind, {}).get("commit")
            call = RunCall("log", time, None, False if framework.has_more else commit)
            call.at = step if framework.has_step else None
        call.step = None if self._axis else call.at
        return self._calls.put(self._queue, call)

    def end_queueing(self) -> None:
        if self._calls and self._queue is not None and private.service_is_up():
            self._calls.end(self._queue)

    def tend(self) -> None:
        self._tell_definitions()
        self.address.name = _name_of(self.wrapped)

    def writer_through(self, log: Through) -> Writer:
        def through(values: dict[str, float], step: int) -> object:
            if (calls := self._calls) is None:
                return log(values, step)

            def add_to_row(call: channel.Log, payload: bytes) -> None:
                is_ahead = call.step is not None and call.step > channel.counter_of(self.wrapped)
                calls.channel.send(payload, call.step if is_ahead else None)

            with calls.catching(add_to_row):
                return log(values, step)

        def guard() -> contextlib.AbstractContextManager[None]:
            return self._calls.unobserved() if self._calls else contextlib.nullcontext()

        self._is_relayed = True
        return OrderedWriter(self.address, time.time(), None, through, run=self.wrapped, guard=guard)

    def credentials(self, *, fresh: bool = False) -> dict[str, str]:
        return {"WANDB_API_KEY": self._key} if self._key else {}

    def takes(self, value: object) -> bool:
        return is_media(value) and not type(value).__module__.startswith(("mlflow.", "PIL."))

    def pass_through(self, key: str, value: Any, step: int | None) -> None:
        self.wrapped.log({key: value}, step=None if self._axis else step, commit=False)

    def pass_later(self, key: str, value: Any, step: int | None, *, implied: int) -> Callable[[], None]:
        """It takes its turn now. The numbers of its `Tracker.log` follow, and commit the row if they would."""
        calls, queue = self._calls, self._queue
        call = RunCall("tracker", time.time(), None if self._axis else step, commit=False, at=step)
        if calls is None or queue is None or (queued := calls.put(queue, call)) is None:
            return functools.partial(self.pass_through, key, value, step)
        self._has_media = True

        def fill(log: channel.Log, payload: bytes) -> None:
            if queue.closed or call.serial:  # It has missed its turn.
                calls.channel.send(payload)
            else:
                queue.fill(queued, payload, tuple(log.names()))

        def encode() -> None:
            try:
                with calls.catching(fill):
                    self.wrapped.log({key: value}, commit=False)
            finally:
                queued.ready = True

        return encode

    def log_directly(self, rows: list[SeriesRow], step: int | None) -> None:
        self.wrapped.log({series.key.name: v for row in rows for series, v in row.values.items()}, step=step)

    def release(self, ending: Ending) -> None:
        if self._finished or self._released:
            return
        self._released = True
        if not private.service_is_up():
            return  # A signal has ended it too. The hub has reopened the run.
        self.end_queueing()
        # At exit W&B's own hook follows, and it alone knows the exit code.
        # Its service dies with this process, and stores its last rows only if the run is finished.
        if (self.address.owned or ending.dying) and not ending.at_exit:
            self.wrapped.finish(exit_code=EXIT_CODES[ending.outcome])

    def _intercept(self) -> Interceptor | None:
        try:
            _ = self.wrapped.dir  # A run that has been pickled attaches when it is first used.
            if missing := private.missing(self.wrapped):
                raise AttributeError(f"it lacks {', '.join(missing)}")
            return Interceptor.of(self.wrapped, self.address.options["folder"], self._axis)
        except AttributeError as error:
            _once.warn(
                "this version of wandb is not one that trackmerge knows (%s). Your own calls go straight to it. "
                "Merged values whose step has passed by then go to the companion run, and the System tab gets "
                "nothing. Upgrade trackmerge.",
                error,
                topic="unknown version",
            )
            return None

    def _tell_definitions(self) -> None:
        if (calls := self._calls) and calls.version != self._told_version:
            # The encoder holds Python's lock throughout, so it needs none of ours.
            self._told_version = calls.version
            self.address.options["definitions"] = msgspec.json.encode(calls.definitions).decode()


def _name_of(run: Any) -> str:
    return printable(run.name or "")


def address_of(run: Any, config: Config, axis: str = "") -> Address:
    settings = run.settings
    options = {
        "axis": axis or keys.STEP_AXIS,
        "project": run.project or "",
        "entity": run.entity or "",
        "folder": os.path.abspath(settings.root_dir or "."),
        "base_url": settings.base_url or "",
        "offline": "1" if settings.mode in ("offline", "dryrun") else "",
    }
    if _OUR_LABELS.fullmatch(settings.x_label or ""):  # W&B's own monitor labels its lines with it.
        options["label_prefix"] = "trackmerge_"
    volume = Volume.of(config, has_system_metrics=True)
    return Address("wandb", "W&B", run.id, options, volume=volume, name=_name_of(run))
