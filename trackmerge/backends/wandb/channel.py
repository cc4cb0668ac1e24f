"""W&B's private messages between a run object and its service. The comparison of twins fails if they change."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trackmerge.backends.wandb import private
from trackmerge.backends.wandb.definitions import Definition
from trackmerge.model import keys

_SUMMARIES = ("copy", "first", "last", "max", "mean", "min", "none")
_COUNTER = "trackmerge_counter"


class Log(NamedTuple):
    """A `run.log`, after W&B has checked it and saved its media. Each value is JSON."""

    items: dict[str, str]
    step: int | None = None
    commit: bool | None = None

    def values(self, wanted: Container[str] | None = None) -> dict[str, Any]:
        return {key: json.loads(text) for key, text in self.items.items() if wanted is None or key in wanted}

    def names(self) -> Iterator[str]:
        """The keys that have a chart. W&B names those in a nested dict with dots, and media is such a dict too."""
        for key, text in self.items.items():
            if key != "_timestamp":
                yield from _leaves(key, json.loads(text)) if text.startswith("{") else [key]


class Define(NamedTuple):
    """A `run.define_metric`."""

    name: str
    definition: Definition
    overwrite: bool


class Summarise(NamedTuple):
    """A write to `run.summary`, by each key's path. A value is JSON, and None removes the key."""

    changes: dict[tuple[str, ...], str | None]


Call = Log | Define | Summarise


class Channel:
    """The way from a run object to W&B's service."""

    def __init__(self, run: Any) -> None:
        self._run = run
        _ = run.dir  # A run that has been pickled attaches when it is first used.
        self.interface = getattr(run, "_interface", None) or run._backend.interface
        self._publish = type(self.interface)._publish.__get__(self.interface)

    @property
    def may_have_definitions(self) -> bool:
        return bool(self._run._is_attached or self._run._telemetry_obj.feature.metric)

    def file(self, folder: str) -> Path | None:
        """An attached run is not told where its file is."""
        own = Path(self._run.settings.sync_file)
        found = [own] if own.exists() else Path(folder).glob(f"*wandb/*run-*/{own.name}")
        return max(found, key=lambda path: path.stat().st_mtime, default=None)

    def divert(self, take: Callable[[Call, Any], bool], counter: Callable[[], int | None]) -> None:
        """`take` sees each call and its record first, and says whether it has dealt with it.

        `run.step` becomes `counter()`, unless that is None.
        """

        def publish(record: Any, *args: Any, **kwargs: Any) -> None:
            if (call := _decode(record)) is None or not take(call, record):
                self._publish(record, *args, **kwargs)

        self.interface._publish = publish
        vars(self._run)[_COUNTER] = counter
        if not isinstance(own := type(self._run).step, _Step):
            type(self._run).step = _Step(own)

    def amend_summary(self, amend: Callable[[Callable[[], dict[str, Any]]], dict[str, Any]]) -> None:
        """Each read of `run.summary` becomes `amend(read)`."""
        summary = self._run.summary
        read = summary._get_current_summary_callback
        object.__setattr__(summary, "_get_current_summary_callback", lambda: amend(read))

    def send(
        self, payload: bytes, step: int | None = None, commit: bool = False, aside: Container[str] = ()
    ) -> None:
        """Passes a call on. A `run.log` gets this step and commit, and its keys in `aside` get our prefix."""
        record = _record().FromString(payload)
        if record.request.HasField("partial_history"):
            row = record.request.partial_history
            row.ClearField("step")
            if step is not None:
                row.step.num = step
            row.action.flush = commit
            for item in row.item if aside else ():
                if any(name in aside for name in Log({item.key: item.value_json}).names()):
                    item.key = keys.ASIDE + item.key
        self._publish(record)

    def send_nothing(self) -> None:
        """A `run.log` that has no values, not even its time, and commits nothing."""
        record = _record()
        record.request.partial_history.action.flush = False
        self._publish(record)

    def send_stats(self, time: float, values: Mapping[str, float]) -> None:
        """Values for the System tab. They keep their time, and leave the counter and the open row alone."""
        record = _record()
        record.stats.timestamp.FromMicroseconds(round(time * 1e6))
        for key, value in values.items():
            record.stats.item.add(key=key, value_json=json.dumps(value))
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
        step = counter() if counter else None
        return self._own.__get__(run, kind) if step is None else step


def asks_service(run: Any) -> bool:
    """In older releases `run.step` counts only the calls on that one object, and so not the hub's."""
    return hasattr(getattr(run, "_interface", None), "deliver_history_step")


def counter_of(run: Any) -> int:
    """W&B's own counter, once its service has had all earlier calls. In its shared mode a run has none."""
    settings = run.settings
    if settings.mode == "shared":
        run.status()
        return 0
    if not asks_service(run):
        return int(run.summary.get("_step", -1)) + 1  # The open row may be later.
    if step := run.step:
        return int(step)
    # A run that was resumed or forked says 0 until its first call.
    if not private.missing(run):
        Channel(run).send_nothing()
    elif settings.resume or settings.fork_from or settings.resume_from:
        run.log({}, commit=False)
    return int(run.step)


def decode(payload: bytes) -> Call | str | None:
    """A call, a row of the run's file, or the text of a mark."""
    record = _record().FromString(payload)
    if record.metric.name == keys.STEP_AXIS:
        return str(record.uuid)
    return Log(_items(record.history.item)) if record.HasField("history") else _decode(record)


def has_stats() -> bool:
    return hasattr(_record().stats, "timestamp")


def _record(**fields: Any) -> Any:
    return importlib.import_module("wandb.proto.wandb_internal_pb2").Record(**fields)


def _decode(record: Any) -> Call | None:
    if record.request.HasField("partial_history"):
        row = record.request.partial_history
        step = row.step.num if row.HasField("step") else None
        return Log(_items(row.item), step, row.action.flush if row.HasField("action") else None)
    if (metric := record.metric).name or metric.glob_name:
        summary = tuple(kind for kind in _SUMMARIES if getattr(metric.summary, kind, False))
        definition = Definition(metric.step_metric, metric.options.step_sync, metric.options.hidden, summary)
        return Define(metric.name or metric.glob_name, definition, metric._control.overwrite)
    if record.HasField("summary"):
        changes: dict[tuple[str, ...], str | None] = {
            _path(each): each.value_json for each in record.summary.update
        }
        return Summarise(changes | dict.fromkeys(map(_path, record.summary.remove)))
    return None


def _path(item: Any) -> tuple[str, ...]:
    return tuple(item.nested_key) or (item.key,)


def _items(items: Any) -> dict[str, str]:
    return {".".join(_path(item)): item.value_json or "null" for item in items}


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_type" not in value:
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner)
    else:
        yield key
