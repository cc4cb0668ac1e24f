"""What a run's summary will be once some calls that still wait have reached it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from trackmerge.backends.wandb import channel
from trackmerge.backends.wandb.definitions import Definitions


def amended(summary: dict[str, Any], calls: Iterable[object], definitions: Definitions) -> dict[str, Any]:
    """W&B may have had some of the calls already, so applying one twice must change nothing."""
    for call in calls:
        if isinstance(call, channel.Summarise):
            for path, text in call.changes.items():
                _write(summary, path, text)
        elif isinstance(call, channel.Log):
            for name, value in call.values().items():
                _log(summary, name, value, definitions.of(name).summary)
    return summary


def _write(summary: dict[str, Any], path: tuple[str, ...], text: str | None) -> None:
    for name in path[:-1]:
        if not isinstance(summary.get(name), dict):
            summary[name] = {}
        summary = summary[name]
    if text is None:
        summary.pop(path[-1], None)
    else:
        summary[path[-1]] = json.loads(text)


def _log(summary: dict[str, Any], name: str, value: Any, kinds: tuple[str, ...]) -> None:
    """A mean cannot be brought up to date without its count, and lags until W&B has the call."""
    if "none" in kinds:
        return
    if kinds in ((), ("copy",)) or not isinstance(value, int | float):
        summary[name] = value
        return
    before = summary[name] if isinstance(summary.get(name), dict) else {}
    summary[name] = {kind: _combined(kind, before.get(kind, value), value) for kind in kinds}


def _combined(kind: str, old: float, new: float) -> float:
    return {"min": min(old, new), "max": max(old, new), "last": new}.get(kind, old)
