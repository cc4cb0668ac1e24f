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

from trackmerge.backends.mlflow.children import ORDER_TAG
from trackmerge.model.redaction import printable
from trackmerge.report.inventory import SECTIONS, most_telling

# The kinds of view, of which the first that has charts is the main one.
TITLES = {"ranks": "Charts of all ranks", "job": "Charts of the whole job", "own": "Charts of merged values"}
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
    span: tuple[float, float] | None = None  # For the parts of one chart, so that they have one scale.
    kind: str = "ranks"  # Of its view.


class Location(NamedTuple):
    """Where a run is."""

    experiment: str
    run: str
    workspace: str = ""

    def query(self, **fields: str) -> str:
        fields |= {"workspace": self.workspace} if self.workspace else {}
        return "?" + urlencode(fields, quote_via=quote, safe="/,") if fields else ""


def view_path(place: Location, view: str) -> str:
    return (
        f"#/experiments/{place.experiment}/runs{place.query(viewStateShareKey=view, compareRunsMode='CHART')}"
    )


def encode_view(run: Any, charts: list[Card], limit: int, version: tuple[int, ...]) -> str:
    """The tag for a run's `RunInfo`, with as many of the charts as fit in `limit` characters."""

    def encoded(count: int) -> str:
        state = _state(run.run_id, most_telling(charts, count), len(charts) - count)
        text = json.dumps(state, separators=(",", ":"))
        if version >= _COMPRESSED_SINCE:
            text = "deflate;" + base64.b64encode(zlib.compress(text.encode(), 9)).decode()
        if version >= _NAMED_SINCE:
            title = f"{run.run_name or run.run_id}"[:70] + f": {TITLES[charts[0].kind].lower()}"
            text = json.dumps({"name": title, "createdAt": run.start_time or 0, "state": text})
        return text

    count = min(len(charts), limit // 10)
    while len(text := encoded(count)) > limit and count:
        count = min(count * limit // len(text), count - 1)
    return text


def _state(run: str, charts: list[Card], left_out: int) -> dict[str, Any]:
    note = f" ({left_out:,} more charts are in the report)" if left_out else ""
    used = [section for section in SECTIONS if any(chart.section == section for chart in charts)]
    # A legend has two lines of text. Where dashes tell the lines apart, it must show them all.
    columns = 1 if any(len(chart.metrics) > 2 for chart in charts) else 2
    sections = [
        # A section that is named like a key's prefix gets that prefix's single charts too. No key has a comma.
        {"uuid": f"s-{name}", "name": f"{name}, all ranks{note if name == used[0] else ''}"}
        | {"display": True, "isReordered": True, "columns": columns, "cardHeight": 400}
        for name in used
    ]
    runs = [f"'{each}'" for each in dict.fromkeys(each for chart in charts for each in chart.runs) or [run]]
    return {
        **_DEFAULTS,
        "searchFilter": "attributes.run_id " + (f"IN ({', '.join(runs)})" if runs[1:] else f"= {runs[0]}"),
        # Sorted by their start, children are folded under their parent, and only the parent is drawn.
        "orderByKey": f"tags.`{ORDER_TAG}`",
        "orderByAsc": True,
        "runsHiddenMode": "SHOW_ALL",
        "runListHidden": True,
        "isAccordionReordered": True,
        "compareRunSections": sections,
        "compareRunCharts": [_card(number, chart) for number, chart in enumerate(charts)],
    }


def _card(number: int, chart: Card) -> dict[str, Any]:
    metrics, scale = chart.metrics, {}
    if chart.span and (margin := (chart.span[1] - chart.span[0]) / 20):
        scale = {"range": {"yMin": chart.span[0] - margin, "yMax": chart.span[1] + margin}}
    return scale | {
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


def describe(description: str, place: Location, views: dict[str, str], charts: list[Card]) -> str:
    """The run's description with our links at its end, since MLflow shows only the first lines.

    The user's text is never cut to make room.
    """
    theirs = "\n\n".join(filter(None, _BLOCK.split(description)))
    report = f"#/experiments/{place.experiment}/runs/{place.run}/artifactPath/trackmerge/report.html{place.query()}"
    main = [
        *(f"**[{TITLES[kind]}]({view_path(place, view)})**" for kind, view in views.items()),
        f"[Report]({report})",
    ]
    head = (f"{theirs}\n\n" if theirs else "") + f"{_BEGIN}\n\n{' · '.join(main)}\n\n"
    limit = _DESCRIPTION_LIMITS[len(theirs) > _DESCRIPTION_LIMITS[0]]
    for count in range(min(len(charts), 24), -1, -1):
        links = " · ".join(_metric_link(place, chart) for chart in most_telling(charts, count))
        if len(text := head + (f"{links}\n\n" if links else "") + _END) <= limit:
            return text
    return theirs


def _metric_link(place: Location, chart: Card) -> str:
    """The metric page needs no stored state, so these links outlive the view, and also a reload of the page."""
    metrics = chart.metrics
    given = {
        "runs": chart.runs,
        "metric": metrics[0],
        "experiments": [place.experiment],
        "plot_metric_keys": metrics,
    }
    query = {name: json.dumps(value, separators=(",", ":")) for name, value in given.items()}
    query["x_axis"] = "wall" if chart.sampled else "step"
    return f"[{_markdown(chart.title)}](#/metric{place.query(**query)})"


def _markdown(text: str) -> str:
    """Entities are text in every dialect, where backslash escapes differ."""
    return re.sub(
        r"[^\w /,]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", printable(text[:80])
    )
