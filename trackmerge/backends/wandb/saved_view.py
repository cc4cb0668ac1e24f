"""Adds panels to the project's saved view, and changes nothing else in it.

wandb-workspaces would drop all that its models do not know, such as the workspace's settings. So its models make
only what is new, and the view is read and stored as plain JSON, through two private functions of that library.
"""

from __future__ import annotations

import hashlib
import importlib
import json
from types import SimpleNamespace
from typing import Any, NamedTuple

from trackmerge.backends.view import Unavailable
from trackmerge.model.records import Chart

TITLE = "trackmerge: all ranks"
_NAME_IN_URL = "trackmerge0"
_NAME = f"nw-{_NAME_IN_URL}-v"
_ADDED = "trackmergePanels"  # The ids of all panels that were ever added, so that a deleted one stays away.
_MAX_LINES = 64
_UPGRADE = "pip install -U wandb wandb-workspaces"


class Library(NamedTuple):
    """The modules of wandb-workspaces."""

    workspaces: Any
    reports: Any
    requests: Any


class SavedView:
    """Making one reads the view from the server."""

    def __init__(self, entity: str, project: str) -> None:
        self._library = library()
        fresh = self._library.workspaces.Workspace(entity=entity, project=project, name=TITLE)
        # Left alone, each save makes another view under a random name. There is no public way to choose it.
        fresh._internal_name = _NAME
        self.url = str(fresh.url)
        self._place = {"entity": entity, "project": project, "name": _NAME}
        try:
            self._stored = self._library.requests.get_view_dict(entity, project, _NAME_IN_URL)
            self._spec = json.loads(self._stored["spec"])
        except ValueError as error:
            if not str(error).startswith("Workspace `"):
                raise
            self._stored, self._spec = {"displayName": TITLE}, _plain(fresh._to_model().spec)
        self._sections = self._spec["section"]["panelBankConfig"].setdefault("sections", [])

    def panels(self) -> list[dict[str, Any]]:
        return [panel for section in self._sections for panel in section.get("panels", [])]

    def has_had(self, pattern: str, axis: str) -> bool:
        """Also if someone has changed, moved or deleted that panel since."""
        own = _id_of(pattern, axis)
        return own in self._spec.get(_ADDED, ()) or any(
            panel.get("__id__") == own or (config.get("metricRegex"), config.get("xAxis")) == (pattern, axis)
            for panel in self.panels()
            for config in [panel.get("config") or {}]
        )

    def add(self, chart: Chart, axis: str, runs: int) -> None:
        plot = self._library.reports.LinePlot(
            title=chart.title, x=axis, metric_regex=chart.pattern, max_runs_to_show=runs
        )
        panel = {**_plain(plot._to_model()), "__id__": _id_of(chart.pattern, axis)}
        # A panel that matches by pattern would show ten lines, all in their run's one colour.
        panel["config"] |= {"metricRegexMaxNumMatches": _MAX_LINES, "colorEachMetricDifferently": True}
        self._section(chart.section).setdefault("panels", []).append(panel)
        self._spec.setdefault(_ADDED, []).append(panel["__id__"])

    def save(self) -> None:
        """A server that can tell refuses it if the view has changed since it was read."""
        self._library.requests.upsert_view2(
            SimpleNamespace(
                **self._place,
                id=self._stored.get("id", ""),
                display_name=self._stored["displayName"],
                updated_at=self._stored.get("updatedAt"),
                spec=SimpleNamespace(model_dump_json=lambda **options: json.dumps(self._spec)),
            )
        )

    def _section(self, name: str) -> Any:
        own = _id_of("section", name)
        for section in self._sections:
            if section.get("__id__") == own or section.get("name") == name:
                return section
        made = self._library.workspaces.Section(name=name, is_open=True)
        self._sections.append({**_plain(made._to_model()), "__id__": own})
        return self._sections[-1]


def library() -> Library:
    try:
        reports = importlib.import_module("wandb_workspaces.reports.v2")
        workspaces = importlib.import_module("wandb_workspaces.workspaces")
    except ImportError:
        raise Unavailable(f"it needs wandb-workspaces: {_UPGRADE}") from None
    homes = (getattr(workspaces, name, None) for name in ("_api", "internal"))
    requests = next((home for home in homes if hasattr(home, "get_view_dict")), None)
    if not (hasattr(reports.LinePlot, "metric_regex") and hasattr(requests, "upsert_view2")):
        raise Unavailable(f"this release of wandb-workspaces does not suit: {_UPGRADE}")
    return Library(workspaces, reports, requests)


def _plain(model: Any) -> Any:
    return json.loads(model.model_dump_json(by_alias=True, exclude_none=True))


def _id_of(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:11]
