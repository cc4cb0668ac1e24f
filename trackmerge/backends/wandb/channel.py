"""W&B's private messages between a run object and its service. The property test fails if they change."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trackmerge.backends.wandb.definitions import Definition
from trackmerge.backends.wandb.entries import Entry
from trackmerge.model import keys

_SUMMARIES = ("copy", "first", "last", "max", "mean", "min", "none")
_COUNTER = "trackmerge_counter"


class Log(NamedTuple):
    """A `run.log`, after W&B has checked it and saved its media."""

    entries: list[Entry]
    step: int | None = None
    commit: bool | None = None


class Define(NamedTuple):
    """A `run.define_metric`."""

    name: str
    definition: Definition
    overwrite: bool


class Summarise(NamedTuple):
    """A write to `run.summary`. None removes a key."""

    changes: dict[str, Entry | None]


Call = Log | Define | Summarise


class Channel:
    """The way from a run object to W&B's service. Making one raises AttributeError if W&B has moved that."""

    def __init__(self, run: Any) -> None:
        self._run = run
        _ = run.dir  # A run that has been pickled attaches when it is first used.
        self.interface = getattr(run, "_interface", None) or run._backend.interface
        self._publish = type(self.interface)._publish.__get__(self.interface)

    @property
    def is_attached(self) -> bool:
        return bool(getattr(self._run, "_is_attached", False))

    @property
    def is_finished(self) -> bool:
        return bool(getattr(self._run, "_is_finished", False))

    @property
    def may_have_definitions(self) -> bool:
        with contextlib.suppress(AttributeError):
            return self.is_attached or bool(self._run._telemetry_obj.feature.metric)
        return True

    def file(self, folder: str) -> Path | None:
        """An attached run is not told where its file is."""
        own = Path(self._run.settings.sync_file)
        found = [own] if own.exists() else Path(folder).glob(f"*wandb/*run-*/{own.name}")
        return max(found, key=lambda path: path.stat().st_mtime, default=None)

    def divert(self, take: Callable[[Call], bool], counter: Callable[[], int]) -> None:
        """`take` sees each call first, and says whether it has dealt with it. `run.step` becomes `counter()`."""

        def publish(record: Any, *args: Any, **kwargs: Any) -> None:
            if (call := _decode(record)) is None or not take(call):
                self._publish(record, *args, **kwargs)

        self.interface._publish = publish
        vars(self._run)[_COUNTER] = counter
        if not isinstance(own := type(self._run).step, _Step):
            type(self._run).step = _Step(own)

    def send_row(self, entries: list[Entry], axes: Mapping[str, float]) -> None:
        record = _record()
        row = record.request.partial_history
        row.item.extend(entry.item for entry in entries)
        for key, value in axes.items():
            _fill(row.item.add(), key.split("."), value)
        row.action.flush = True
        self._publish(record)

    def commit_pending(self) -> None:
        self.send_row([], {})

    def send_summary(self, changes: Mapping[str, Entry | None]) -> None:
        record = _record()
        for name, entry in changes.items():
            if entry is None:
                _fill(record.summary.remove.add(), [name])
            else:
                _fill(
                    record.summary.update.add(),
                    getattr(entry.item, "nested_key", None) or [name],
                    entry.value,
                )
        self._publish(record)

    def send_mark(self, mark: str) -> None:
        """A record that W&B stores, and that changes nothing."""
        record = _record(uuid=mark)
        record.metric.name, record.metric.options.hidden = keys.STEP_AXIS, True
        self._publish(record)


class _Step:
    """Replaces the property `Run.step`. A run that is not wrapped gets W&B's own answer."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __get__(self, run: Any, kind: type | None = None) -> Any:
        if run is None:
            return self
        counter = vars(run).get(_COUNTER)
        return counter() if counter else self._own.__get__(run, kind)


def decode_stored(payload: bytes) -> Call | str | None:
    """A record of the run's file, or the text of a mark."""
    record = _record().FromString(payload)
    if record.metric.name == keys.STEP_AXIS:
        return str(record.uuid)
    return Log(_entries(record.history.item)) if record.HasField("history") else _decode(record)


def _record(**fields: Any) -> Any:
    return importlib.import_module("wandb.proto.wandb_internal_pb2").Record(**fields)


def _decode(record: Any) -> Call | None:
    if record.request.HasField("partial_history"):
        row = record.request.partial_history
        step = row.step.num if row.HasField("step") else None
        return Log(_entries(row.item), step, row.action.flush if row.HasField("action") else None)
    if (metric := record.metric).name or metric.glob_name:
        summary = tuple(kind for kind in _SUMMARIES if getattr(metric.summary, kind, False))
        definition = Definition(metric.step_metric, metric.options.step_sync, metric.options.hidden, summary)
        return Define(metric.name or metric.glob_name, definition, metric._control.overwrite)
    if record.HasField("summary"):
        removed = dict.fromkeys(entry.key for entry in _entries(record.summary.remove))
        return Summarise({**{entry.key: entry for entry in _entries(record.summary.update)}, **removed})
    return None


def _entries(items: Any) -> list[Entry]:
    return [
        Entry(item.key or ".".join(item.nested_key), json.loads(item.value_json or "null"), item)
        for item in items
    ]


def _fill(item: Any, path: list[str], *value: Any) -> None:
    if len(path) > 1:
        item.nested_key.extend(path)
    else:
        item.key = path[0]
    if value:
        item.value_json = json.dumps(*value)
