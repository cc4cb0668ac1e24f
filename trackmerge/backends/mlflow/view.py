"""A saved view for each run, kept in a tag of its experiment, and the report among the run's artifacts."""

from __future__ import annotations

import contextlib
import re
import shlex
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trackmerge.backends.mlflow import view_state
from trackmerge.backends.mlflow.children import Children, is_of_one_rank
from trackmerge.backends.mlflow.view_state import Card
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.backends.view import Link
from trackmerge.backends.writer import Writer
from trackmerge.model.records import Chart, Series
from trackmerge.model.redaction import redact

KEPT_VIEWS = 50  # Every page of an experiment loads all of its tags.
_TAG = "mlflow.sharedViewState."
_OURS = re.compile(re.escape(_TAG) + r"trackmerge-(\d+)-([^_]+)(_\w+)?")
_DESCRIPTION = "mlflow.note.content"
_OLD_TAG_LIMIT = 5_000
_LINES_A_CARD = 4  # More would not fit into the legend, and from seven on two would look alike.
_LOCAL_UI = "http://127.0.0.1:5000"


class MlflowView:
    """Saves the view again only when the charts have changed. The user's description is kept."""

    takes_report, waits_for = True, ""

    def __init__(self, writer: Writer) -> None:
        own = writer.parent if isinstance(writer, Children) else writer.parts[0]
        assert isinstance(own, MlflowWriter)
        self._sink, self._writer, self._run = writer, own, writer.address.run
        self._uri = writer.address.options["uri"]
        self._limit = 20_000
        self._version: tuple[int, ...] = ()
        self._saved: list[Card] | None = None

    def prepare(self) -> None:
        self._writer.client  # noqa: B018  It imports MLflow.

    def show(self, charts: list[Chart], single_rank_series: list[Series]) -> Link:
        client, cards = self._writer.client, [card for chart in charts for card in self._cards(chart)]
        run = client.get_run(self._run)
        place = view_state.Location(
            run.info.experiment_id, self._run, self._writer.address.options.get("workspace", "")
        )
        # A legend lists every run of its view, drawn or not. So charts of other runs are in a view of their own.
        kinds = [kind for kind in view_state.TITLES if any(card.kind == kind for card in cards)]
        stem = f"trackmerge-{run.info.start_time or 0}-{self._run}"
        views = {kind: f"{stem}_{kind}" if number else stem for number, kind in enumerate(kinds)}
        if cards != self._saved:
            for kind, view in views.items():
                self._save(run.info, view, [card for card in cards if card.kind == kind])
            self._prune(place.experiment, stem)
            self._saved = cards
        before = client.get_run(self._run).data.tags.get(_DESCRIPTION, "")
        if (after := view_state.describe(before, place, views, cards)) != before:
            client.set_tag(self._run, _DESCRIPTION, after, synchronous=True)
        return self._link(view_state.view_path(place, stem))

    def attach(self, report: Path, *, last: bool) -> None:
        client = self._writer.client
        import mlflow

        # Older clients find a server's artifact store through the global URI. This process is ours alone.
        if mlflow.get_tracking_uri() != self._uri:
            mlflow.set_tracking_uri(self._uri)
        client.log_artifact(self._run, str(report), "trackmerge")

    def record(self, figures: dict[str, float]) -> None:
        client = self._writer.client
        from mlflow.entities import Metric

        # At step 0 a model that is logged later would take them.
        stored, now = client.get_run(self._run).data.metrics, round(time.time() * 1000)
        if metrics := [Metric(name, v, now, 1) for name, v in figures.items() if stored.get(name) != v]:
            client.log_batch(self._run, metrics, synchronous=True)

    def _cards(self, chart: Chart) -> list[Card]:
        """The lines of one run share a colour, and differ only in their dashes. So many lines take several cards."""
        by_run: dict[str, list[Series]] = {}
        for series in chart.lines:
            by_run.setdefault(self._sink.holder(series).address.run, []).append(series)
        if len(by_run) > 1 and self._run in by_run:
            # The mean is in the user's run, and its extremes are in a child.
            del by_run[self._run]
            chart = chart._replace(title=chart.title.replace("(mean, ", "("))
        lines = [series for own in by_run.values() for series in own]
        if max(map(len, by_run.values())) <= _LINES_A_CARD:
            return [self._card(chart, chart.title, lines, None)]
        groups = [lines[start : start + _LINES_A_CARD] for start in range(0, len(lines), _LINES_A_CARD)]
        return [
            self._card(chart, f"{chart.title} ({number} of {len(groups)})", group, chart.span)
            for number, group in enumerate(groups, 1)
        ]

    def _card(self, chart: Chart, title: str, lines: list[Series], span: tuple[float, float] | None) -> Card:
        holders = list(map(self._sink.holder, lines))
        runs = tuple(dict.fromkeys(holder.address.run for holder in holders))
        if self._sink.address.layout == "keys" or is_of_one_rank(holders[0]):
            kind = "ranks"
        else:
            kind = "own" if runs == (self._run,) else "job"
        names = tuple(dict.fromkeys(map(self._sink.name, lines)))
        return Card(title, chart.section, chart.sampled, runs, names, span, kind)

    def _save(self, info: Any, view: str, cards: list[Card]) -> None:
        import mlflow

        self._version = self._version or ui_version(self._uri)
        value = view_state.encode_view(info, cards, self._limit, self._version)
        try:
            self._writer.client.set_experiment_tag(info.experiment_id, _TAG + view, value)
        except mlflow.MlflowException as error:
            if len(value) <= _OLD_TAG_LIMIT or not re.search("length|too long", str(error), re.IGNORECASE):
                raise
            self._limit = _OLD_TAG_LIMIT
            self._save(info, view, cards)

    def _prune(self, experiment: str, own: str) -> None:
        client = self._writer.client
        tags = client.get_experiment(experiment).tags
        jobs = {
            tag: (int(ours[1]), ours[2])
            for tag in tags
            if (ours := _OURS.fullmatch(tag)) and tags[tag] and not tag.startswith(_TAG + own)
        }
        kept = sorted(set(jobs.values()), reverse=True)[: KEPT_VIEWS - 1]
        for tag in [tag for tag, job in jobs.items() if job not in kept]:
            try:
                client.delete_experiment_tag(experiment, tag)
            except Exception:
                # Older clients and servers cannot delete a tag. Another job may also have got there first.
                if tag in client.get_experiment(experiment).tags:
                    client.set_experiment_tag(experiment, tag, "")

    def _link(self, path: str) -> Link:
        scheme = urlsplit(self._uri).scheme
        if scheme in ("http", "https"):
            return Link(f"{redact(self._uri).rstrip('/')}/{path}")
        if self._uri.startswith("databricks") or scheme in ("arn", "azureml"):
            return Link(f"{path} in your MLflow UI")
        store = self._uri if scheme in ("", "file", "sqlite") else redact(self._uri)
        allow = "MLFLOW_ALLOW_FILE_STORE=true " if scheme in ("", "file") else ""
        return Link(f"{_LOCAL_UI}/{path}", f"{allow}mlflow ui --backend-store-uri {shlex.quote(store)}")


def ui_version(uri: str) -> tuple[int, ...]:
    """The server's release. Where there is none or it does not say, the client's."""
    import mlflow

    version = mlflow.__version__
    if urlsplit(uri).scheme in ("http", "https"):
        with contextlib.suppress(Exception):  # The client has no public way to ask with its credentials.
            from mlflow.utils.credentials import get_default_host_creds
            from mlflow.utils.rest_utils import http_request

            answer = http_request(get_default_host_creds(uri), "/version", "GET").text
            version = answer if re.match(r"\d+\.\d+", answer) else version
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
