"""Packs the curves for the report's page, where `data.js` unpacks them."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from trackmerge.journal.grid import Grid
from trackmerge.journal.windows import Curve, Windows
from trackmerge.model import keys
from trackmerge.model.records import RANK_MASK, Key, Op, Scope, Table
from trackmerge.report.inventory import Metric

_FULL_PRECISION_CELLS = 900_000
_MERGED_LABELS = {Op.SUM: "sum", Op.MIN: "least", Op.MAX: "most"}
_LARGEST = 1e38  # Two such values still differ by less than the largest float32.
_Rosters = dict[tuple[bool, bytes], tuple[int, dict[str, Any]]]


def curves_of(metrics: list[Metric], windows: Windows) -> list[tuple[Metric, Curve]]:
    curves = windows.curves()
    found = ((metric, [curves[key] for key in metric.keys if key in curves]) for metric in metrics)
    return [(metric, windows.joined(own)) for metric, own in found if own]


def packed(shown: list[tuple[Metric, Curve]], started: float, *, steps_continue: bool) -> dict[str, Any]:
    """The charts, and the lists of members that they refer to. Times count from `started`.

    Unless each attempt's steps continue those of the one before, only time puts the attempts in order.
    """
    rough = sum(curve.shares.cells["low"].size for _, curve in shown) > _FULL_PRECISION_CELLS
    rosters: _Rosters = {}
    charts = []
    for metric, curve in shown:
        by_step = steps_continue and not metric.keys[0].sampled and not _repeats_steps(curve.summary)
        roster = _roster(metric.keys[0], curve.shares, rosters)
        charts.append(
            {**_chart(metric), **grids(curve, started, by_step=by_step, rough=rough), "roster": roster}
        )
    return {"rosters": [roster for _, roster in rosters.values()], "charts": charts}


def grids(curve: Curve, started: float, *, by_step: bool, rough: bool = False) -> dict[str, Any]:
    return {
        "byStep": by_step,
        "summary": _grid(curve.summary, started, rough=False, peaks="step" if by_step else "time"),
        "shares": _grid(curve.shares, started, rough=rough),
    }


def beginnings(windows: Windows, attempts: int, started: float) -> list[dict[str, float | None]]:
    """When each attempt's values begin, and at which step of the key that it has logged most often."""
    table = windows.summaries.windows
    has_steps = np.array([not key.sampled for key in windows.numbers], bool)[table["key"]]
    found: list[dict[str, float | None]] = []
    for is_own in (table["attempt"] == attempt for attempt in range(attempts)):
        own = table[is_own & has_steps]
        usual = own[own["key"] == np.bincount(own["key"], own["points"], 1).argmax()]
        time = float(table["start"][is_own].min()) - started if is_own.any() else None
        found.append({"time": time, "step": int(usual["first"].min()) if len(usual) else None})
    return found


def _roster(key: Key, grid: Grid, rosters: _Rosters) -> int:
    """Most charts have the same members, so each list is stored once. Returns its index."""
    nodes = key.scope == Scope.NODE_SAMPLE
    identity = (nodes, grid.members.tobytes())
    if identity not in rosters:
        members = grid.members[_by_rank(grid)].tolist()
        labels = [keys.member_label(key, member).replace("_", " ") for member in members]
        numbers = [member & RANK_MASK for member in members]
        rosters[identity] = (
            len(rosters),
            {"nodes": nodes, "labels": labels, "numbers": numbers, "ids": members},
        )
    return rosters[identity][0]


def _by_rank(grid: Grid) -> Table:
    return np.argsort(grid.members & RANK_MASK, kind="stable")


def _chart(metric: Metric) -> dict[str, Any]:
    key = metric.keys[0]
    return {
        "title": metric.title,
        "section": metric.section,
        "sampled": key.sampled,
        "users": key.scope == Scope.USER,
        "subject": "" if key.scope == Scope.USER else key.subject,
        "merged": None if metric.parts else _MERGED_LABELS.get(key.op, "mean"),
        "shared": key.op == Op.SAME or key.is_copy,
    }


def _repeats_steps(grid: Grid) -> bool:
    """As with `step=batch_idx` over several epochs, which is readable only against time."""
    places = zip(
        grid.windows["attempt"].tolist(), (grid.windows["first"] >> grid.step_shift).tolist(), strict=True
    )
    return len(set(places)) < 0.7 * len(grid.windows)


def _grid(grid: Grid, started: float, *, rough: bool, peaks: str = "") -> dict[str, Any]:
    """Columns are in the order of time. With `peaks`, each says on that axis where its extremes lie, and whose.

    The cells hold the finite values, and a bit in `broken` says that there were others too.
    A value is `cell * scale`. Rough cells are the upper halves of float32s, and count from their column's median.
    """
    order = np.lexsort((grid.windows["first"], grid.windows["start"], grid.windows["attempt"]))
    columns, cells = grid.windows[order], np.ix_(order, _by_rank(grid))
    low, high, broken = (grid.cells[name][cells] for name in ("low", "high", "nonfinite"))
    scale = max(float(np.fmax.reduce(np.abs([low, high]), None, initial=0)) / _LARGEST, 1.0)
    places = [columns["first"], columns["last"], columns["start"] - started, columns["end"] - started]
    counts = [columns["attempt"], columns["lap"], columns["points"]]
    if peaks:
        places += [columns[end][peaks] - (started if peaks == "time" else 0) for end in ("min", "max")]
        counts += [columns[end]["member"] for end in ("min", "max")]
    base = _medians(low) if rough else np.zeros(len(columns))
    if rough:
        places += [base, np.fmin.reduce(low, axis=1), np.fmax.reduce(high, axis=1)]
    offset, same = base[:, None] / scale, np.array_equal(low, high, equal_nan=True)
    return {
        "width": len(columns),
        "places": _text(np.array(places, "<f8")),
        "counts": _text(np.array(counts, "<u4")),
        "scale": scale,
        "rough": rough,
        "low": _cells(low / scale - offset, rough),
        "high": None if same else _cells(high / scale - offset, rough),
        "broken": _text(np.packbits(broken > 0, bitorder="little")) if broken.any() else None,
    }


def _medians(cells: Table) -> Table:
    """Of each column's finite values. `np.nanmedian` would warn about a column that has none."""
    middles = np.isfinite(cells).sum(axis=1) // 2
    medians: Table = np.nan_to_num(np.sort(cells, axis=1)[np.arange(len(cells)), middles])
    return medians


def _cells(values: Table, rough: bool) -> str:
    single = values.astype("<f4", order="C")
    return _text(((single.view("<u4") + 0x8000) >> 16).astype("<u2") if rough else single)


def _text(array: Table) -> str:
    return base64.b64encode(array.tobytes()).decode()
