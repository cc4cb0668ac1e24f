"""Cuts rows into batches."""

from __future__ import annotations

import math

from trackmerge.model.records import SeriesRow


def size(rows: list[SeriesRow]) -> int:
    return sum(len(row.values) for row in rows)


def only(rows: list[SeriesRow], *, users: bool) -> list[SeriesRow]:
    parts = ((row, {s: value for s, value in row.values.items() if s.is_users == users}) for row in rows)
    return [SeriesRow(row.step, row.time, values, row.axes) for row, values in parts if values]


def split(rows: list[SeriesRow], limit: int) -> list[list[SeriesRow]]:
    """Rows stay whole unless one alone is over the limit."""
    batches: list[list[SeriesRow]] = []
    room = 0
    for row in rows:
        items = list(row.values.items())
        for start in range(0, len(items), limit):
            values = dict(items[start : start + limit])
            if len(values) > room:
                batches.append([])
                room = limit
            batches[-1].append(SeriesRow(row.step, row.time, values, row.axes))
            room -= len(values)
    return batches


def halves(rows: list[SeriesRow]) -> list[list[SeriesRow]]:
    if len(rows) > 1:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    return split(rows, math.ceil(size(rows) / 2))
