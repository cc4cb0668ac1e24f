"""The text that MLflow's UI reads: a saved view, and links in Markdown.

The view's format is undocumented. A browser test fails when it changes.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from trackmerge.backends.mlflow.children import RANK_TAG
from trackmerge.model.redaction import printable
from trackmerge.report.inventory import SECTIONS, most_telling

_BEGIN, _END = "<!-- trackmerge -->", "<!-- /trackmerge -->"
_BLOCK = re.compile(f"\n{{0,2}}{_BEGIN}.*?{_END}\n{{0,2}}", re.DOTALL)
_DESCRIPTION_LIMITS = (5_000, 8_000)  # Of older servers, and of newer ones.
_COMPRESSED_SINCE, _NAMED_SINCE = (3, 0), (3, 18)
# Older UIs crash on a view that lacks these.
_DEFAULTS: dict[str, Any] = {
    "startTime": "ALL",
    "lifecycleFilter": "Active",
    "datasetsFilter": [],
    "modelVersionFilter": "All Runs",
    "selectedColumns": [],
    "runsExpanded": {},
    "runsPinned": [],
    "runsHidden": [],
    "groupsExpanded": {},
}


class Card(NamedTuple):
    """A chart as MLflow knows it: a line for each of these metrics in each run that has it."""

    title: str
    section: str
    sampled: bool
    runs: tuple[str, ...]
    metrics: tuple[str, ...]


def view_path(experiment: str, view: str) -> str:
    return f"#/experiments/{experiment}/runs?viewStateShareKey={view}&compareRunsMode=CHART"


def encode_view(run: Any, charts: list[Card], limit: int, version: tuple[int, ...]) -> str:
    """The tag for a run's `RunInfo`, with as many of the charts as fit in `limit` characters."""

    def encoded(count: int) -> str:
        state = _state(run.run_id, most_telling(charts, count), len(charts) - count)
        text = json.dumps(state, separators=(",", ":"))
        if version >= _COMPRESSED_SINCE:
            text = "deflate;" + base64.b64encode(zlib.compress(text.encode(), 9)).decode()
        if version >= _NAMED_SINCE:
            title = f"Ranks of {run.run_name or run.run_id}"[:100]
            text = json.dumps({"name": title, "createdAt": run.start_time or 0, "state": text})
        return text

    count = min(len(charts), limit // 10)
    while len(text := encoded(count)) > limit and count:
        count = min(count * limit // len(text), count - 1)
    return text


def _state(run: str, charts: list[Card], left_out: int) -> dict[str, Any]:
    note = f" ({left_out:,} more charts are in the report)" if left_out else ""
    used = [section for section in SECTIONS if any(chart.section == section for chart in charts)]
    sections = [
        # A section that is named like a key's prefix gets that prefix's single charts too. No key has a comma.
        {"uuid": f"s-{name}", "name": f"{name}, all ranks{note if name == used[0] else ''}"}
        | {"display": True, "isReordered": True, "columns": 2, "cardHeight": 400}
        for name in used
    ]
    runs = [f"'{each}'" for each in dict.fromkeys(each for chart in charts for each in chart.runs) or [run]]
    return {
        **_DEFAULTS,
        "searchFilter": "attributes.run_id " + (f"IN ({', '.join(runs)})" if runs[1:] else f"= {runs[0]}"),
        # Sorted by their start, children are folded under their parent, and only the parent is drawn.
        "orderByKey": f"tags.`{RANK_TAG}`",
        "orderByAsc": True,
        "runsHiddenMode": "SHOW_ALL",
        "runListHidden": True,
        "isAccordionReordered": True,
        "compareRunSections": sections,
        "compareRunCharts": [_card(number, chart) for number, chart in enumerate(charts)],
    }


def _card(number: int, chart: Card) -> dict[str, Any]:
    metrics = chart.metrics
    return {
        "uuid": f"c-{number}",
        "type": "LINE",
        "metricSectionId": f"s-{chart.section}",
        "isGenerated": False,
        "deleted": False,
        "displayName": chart.title,
        # Without this the card ignores its name, and lists every key instead.
        "nodeLevelSystemMetricConfiguration": {"metric": chart.title, "type": "node"},
        "metricKey": metrics[0],
        "selectedMetricKeys": metrics,
        # Relative time starts anew for each line, which would shift the ranks against each other.
        "xAxisKey": "time" if chart.sampled else "step",
        "yAxisKey": "metric",
        "scaleType": "linear",
        "lineSmoothness": 0,
        "runsCountToCompare": 20,
    }


def describe(description: str, experiment: str, run: str, view: str, charts: list[Card]) -> str:
    """The run's description with our links at its end, since MLflow shows only the first lines.

    The user's text is never cut to make room.
    """
    theirs = "\n\n".join(filter(None, _BLOCK.split(description)))
    head = (f"{theirs}\n\n" if theirs else "") + (
        f"{_BEGIN}\n\n**[Charts of all ranks]({view_path(experiment, view)})** · "
        f"[Report](#/experiments/{experiment}/runs/{run}/artifactPath/trackmerge/report.html)\n\n"
    )
    limit = _DESCRIPTION_LIMITS[len(theirs) > _DESCRIPTION_LIMITS[0]]
    for count in range(min(len(charts), 24), -1, -1):
        links = " · ".join(_metric_link(experiment, chart) for chart in most_telling(charts, count))
        if len(text := head + (f"{links}\n\n" if links else "") + _END) <= limit:
            return text
    return theirs


def _metric_link(experiment: str, chart: Card) -> str:
    """The metric page needs no stored state, so these links outlive the view."""
    metrics = chart.metrics
    given = {
        "runs": chart.runs,
        "metric": metrics[0],
        "experiments": [experiment],
        "plot_metric_keys": metrics,
    }
    query = {name: json.dumps(value, separators=(",", ":")) for name, value in given.items()}
    query["x_axis"] = "wall" if chart.sampled else "step"
    return f"[{_markdown(chart.title)}](#/metric?{urlencode(query, quote_via=quote, safe='/,')})"


def _markdown(text: str) -> str:
    """Entities are text in every dialect, where backslash escapes differ."""
    return re.sub(
        r"[^\w /,]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", printable(text[:80])
    )
