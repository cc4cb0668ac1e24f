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
from trackmerge.backends.mlflow.children import Children
from trackmerge.backends.mlflow.view_state import Card
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.backends.view import BESIDE_FIGURES, Link
from trackmerge.backends.writer import Writer
from trackmerge.model.records import Chart, Series
from trackmerge.model.redaction import redact

KEPT_VIEWS = 50  # Every page of an experiment loads all of its tags.
_TAG = "mlflow.sharedViewState."
_OURS = re.compile(re.escape(_TAG) + r"trackmerge-(\d+)-\w+")
_DESCRIPTION = "mlflow.note.content"
_OLD_TAG_LIMIT = 5_000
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
        client, cards = self._writer.client, list(map(self._card, charts))
        run = client.get_run(self._run)
        experiment, view = run.info.experiment_id, f"trackmerge-{run.info.start_time or 0}-{self._run}"
        if cards != self._saved:
            self._save(run.info, view, cards)
            self._prune(experiment, _TAG + view)
            self._saved = cards
        home = self._home()
        before = client.get_run(home).data.tags.get(_DESCRIPTION, "")
        if (after := view_state.describe(before, experiment, home, view, cards)) != before:
            client.set_tag(home, _DESCRIPTION, after, synchronous=True)
        return self._link(view_state.view_path(experiment, view))

    def attach(self, report: Path, *, last: bool) -> None:
        client = self._writer.client
        import mlflow

        # Older clients find a server's artifact store through the global URI. This process is ours alone.
        if mlflow.get_tracking_uri() != self._uri:
            mlflow.set_tracking_uri(self._uri)
        client.log_artifact(self._home(), str(report), "trackmerge")

    def record(self, figures: dict[str, float]) -> None:
        client = self._writer.client
        from mlflow.entities import Metric

        metrics = [Metric(name, value, round(time.time() * 1000), 0) for name, value in figures.items()]
        client.log_batch(self._sink.holder(BESIDE_FIGURES).address.run, metrics, synchronous=True)

    def _home(self) -> str:
        """The run that gets the links and the report."""
        alone = self._sink.address.layout == "beside"
        return self._sink.holder(BESIDE_FIGURES).address.run if alone else self._run

    def _card(self, chart: Chart) -> Card:
        runs = dict.fromkeys(self._sink.holder(series).address.run for series in chart.lines)
        names = dict.fromkeys(map(self._sink.name, chart.lines))
        return Card(chart.title, chart.section, chart.sampled, tuple(runs), tuple(names))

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
        others = [
            (int(ours[1]), tag) for tag in tags if (ours := _OURS.fullmatch(tag)) and tags[tag] and tag != own
        ]
        for _, tag in sorted(others, reverse=True)[KEPT_VIEWS - 1 :]:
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
