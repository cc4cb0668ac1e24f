"""One saved view for each W&B project, which every run adds its panels to, and the report in the run."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from trackmerge.backends.view import Link, Unavailable
from trackmerge.backends.wandb import private
from trackmerge.backends.wandb.saved_view import TITLE, SavedView, library
from trackmerge.backends.wandb.writer import WandbWriter
from trackmerge.backends.writer import Writer
from trackmerge.model.records import Chart, Series
from trackmerge.report.inventory import most_telling

_JOBS_A_PANEL = 1  # Each has a line for every rank.
_MAX_PANELS = 300
_REPORT_KEY = "trackmerge/report"


class WandbView:
    """With `live`, the run is open. Otherwise only the project's view is touched."""

    def __init__(self, writer: Writer, *, live: bool) -> None:
        own = writer.parts[0]
        assert isinstance(own, WandbWriter)
        self._sink, self._writer, self._options, self._live = writer, own, writer.address.options, live
        self.takes_report = live  # W&B takes a file only from a run that is open.
        self.waits_for = "wandb sync" if live and self._options.get("offline") else ""
        self._shown: set[tuple[str, str]] = set()
        self._url = ""

    def prepare(self) -> None:
        self._writer.run  # noqa: B018  Two threads must not import W&B at once, and this takes the lock.
        library()

    def show(self, charts: list[Chart], single_rank_series: list[Series]) -> Link:
        panels = {(chart.pattern, self._axis(chart)): chart for chart in most_telling(charts, _MAX_PANELS)}
        if not self._url or not self._shown.issuperset(panels):
            self._url = self._save(panels)
            self._shown.update(panels)
        for series in single_rank_series if self._live else ():
            if isinstance(holder := self._sink.holder(series), WandbWriter):
                holder.hide(series)
        return Link(self._url)

    def attach(self, report: Path, *, last: bool) -> None:
        run = self._writer.run
        import wandb

        # W&B would link to a file elsewhere, and an offline run may be synced when the journal is gone.
        copy = Path(run.dir, "trackmerge", report.name)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(report, copy)
        run.save(str(copy), base_path=run.dir, policy="now")
        if last:
            # Only media is shown as a page, but each version of it is stored for good.
            run.summary[_REPORT_KEY] = wandb.Html(report.read_text(encoding="utf-8"), inject=False)
        run.status()  # Once this round trip is back, W&B's own service has the files.

    def record(self, figures: dict[str, float]) -> None:
        self._writer.run.summary.update(figures)
        self._writer.run.status()

    def _axis(self, chart: Chart) -> str:
        holder = self._sink.holder(chart.lines[0])
        writer = holder if isinstance(holder, WandbWriter) else self._writer
        return writer.axis_of(chart.lines[0]) or "_step"

    def _save(self, panels: dict[tuple[str, str], Chart]) -> str:
        library()
        import wandb

        self._log_in(wandb)
        entity = self._options.get("entity") or wandb.Api().default_entity
        view = SavedView(str(entity), self._options.get("project") or "uncategorized")
        runs = _JOBS_A_PANEL * (1 if self._writer.address.layout == "keys" else 2)
        missing = [identity for identity in panels if not view.has_had(*identity)]
        added = missing[: max(_MAX_PANELS - len(view.panels()), 0)]
        for pattern, axis in added:
            view.add(panels[pattern, axis], axis, runs)
        if added:
            view.save()
        if len(added) < len(missing):
            raise Unavailable(
                f"the view {TITLE!r} is full at {_MAX_PANELS} panels. Remove some, or delete it"
            )
        return view.url

    def _log_in(self, wandb: Any) -> None:
        """wandb-workspaces takes its server and key from the process, which is ours alone."""
        if self._options.get("base_url") and not self._options.get("offline"):
            os.environ["WANDB_BASE_URL"] = self._options["base_url"]
        private.silence()  # Or it would print the link at every save.
