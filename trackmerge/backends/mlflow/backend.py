"""Recognises MLflow's runs and the frameworks' loggers for it, and reopens a run from its store and id."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from trackmerge.backends.base import is_a
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.mlflow import takeover
from trackmerge.backends.mlflow.children import Children
from trackmerge.backends.mlflow.handle import MlflowHandle
from trackmerge.backends.mlflow.limits import limits_of
from trackmerge.backends.mlflow.writer import WORKSPACE, MlflowWriter
from trackmerge.backends.optional import DoctorCheck, Framework, GlobalRun, SideRuns, StockLoggers
from trackmerge.backends.view import View
from trackmerge.model.config import Config, Layout
from trackmerge.model.manifest import Address, Manifest, Volume
from trackmerge.model.redaction import printable, redact

_CHECK_TIMEOUT = "10"
_REMOVED_BY_LIGHTNING = re.compile(r"[^a-zA-Z0-9_/. -]+")


class MlflowBackend(SideRuns, GlobalRun, StockLoggers, DoctorCheck):
    """The hub talks to the store itself, so it can finish the upload when rank 0 is gone."""

    kind = library = "mlflow"
    label = "MLflow"
    makes_runs = True
    loggers = ("MLFlowLogger", "MLflowTracker", "MLflowCallback")

    def recognises(self, thing: object) -> bool:
        return is_a(thing, "mlflow", "Run")

    def open(self, thing: Any, config: Config) -> RunHandle:
        return MlflowHandle(thing, _named(_in_current_store(thing.info.run_id), thing), config)

    def reopen(self, address: Address, config: Config) -> RunHandle:
        return MlflowHandle(None, address, config)

    def writer(self, address: Address, manifest: Manifest, *, live: bool) -> MlflowWriter:
        _without_own_retries()
        if "rewrite" in address.options:  # How journals of version 1 say the same.
            address.aliases = {"train/loss": "loss"}
        return MlflowWriter(address, manifest.config.sample_interval or 1.0, owns_process=True)

    def layout(self, address: Address, config: Config) -> Layout:
        """A key for each rank cannot fit where a run may have only a few names."""
        scarce = limits_of(address.options["uri"]).names is not None
        return "runs" if scarce and "layout" not in config.chosen else config.layout

    def address_of(self, thing: Any, config: Config) -> Address:
        address = _named(_in_current_store(thing.info.run_id), thing)
        address.volume = Volume.of(config, limits_of(address.options["uri"]).our_points)
        return address

    def beside(self, own: Any, manifest: Manifest, *, live: bool) -> Children:
        return Children(own, manifest.world_size, live=live)

    def view(self, writer: Any, *, live: bool) -> View:
        from trackmerge.backends.mlflow.view import MlflowView

        return MlflowView(writer)

    def resume_variables(self, address: Address) -> dict[str, str]:
        return {"MLFLOW_RUN_ID": address.run}

    def with_credentials(self, address: Address) -> Address:
        """Takes them from MLFLOW_TRACKING_URI, if that names the same store."""
        given = os.environ.get("MLFLOW_TRACKING_URI", "")
        return _at(address, given) if redact(given) == address.options["uri"] else address

    def place_for_copy(self, project: str | None, config: Config) -> Address:
        address = _in_current_store("")
        address.options["project"] = project or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        address.volume = Volume.of(config, limits_of(address.options["uri"]).our_points)
        return address

    def make_run(self, address: Address, started: float) -> str:
        _without_own_retries()
        client, name = MlflowWriter(address, 1.0).client, address.options["project"]
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        return str(
            client.create_run(experiment, int(started * 1000), run_name=address.name or None).info.run_id
        )

    def is_configured(self) -> bool:
        return bool(os.environ.get("MLFLOW_TRACKING_URI"))

    def check(self) -> str:
        from mlflow import MlflowClient

        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", _CHECK_TIMEOUT)
        _without_own_retries()
        uri = _in_current_store("").options["uri"]
        path = Path(uri.removeprefix("sqlite:///"))
        if uri.startswith("sqlite:///") and not path.exists() and os.access(path.parent, os.W_OK):
            return f"MLflow will create its store in {path}"
        MlflowClient(uri).search_experiments(max_results=1)
        return f"MLflow answers at {redact(uri)}"

    def run_under(self, logger: Any, framework: Framework) -> RunHandle:
        import mlflow

        if is_a(logger, "transformers.", "MLflowCallback"):
            if not getattr(logger, "_initialized", False):
                framework.set_up()
            # The callback ends its run with `train`. In a second `train`, its first value would start another.
            return self.open(mlflow.active_run() or framework.earlier or mlflow.start_run(), framework.config)
        if is_a(logger, "accelerate.", "MLflowTracker"):
            address = _named(_in_current_store(logger.tracker.info.run_id), logger.tracker)
            return MlflowHandle(logger, address, framework.config)
        run_id = logger.run_id
        uri = getattr(logger.experiment, "tracking_uri", None) or logger._tracking_uri
        address = address_of(run_id, str(uri))
        with contextlib.suppress(Exception):  # Only the report's title needs it.
            _named(address, logger.experiment.get_run(run_id))
        return MlflowHandle(logger, address, framework.config)

    def logged_name(self, logger: Any, key: str) -> str:
        return _REMOVED_BY_LIGHTNING.sub("", key) if is_a(logger, "", "MLFlowLogger") else key

    def before_spawn(self, logger: Any) -> None:
        _ = logger.run_id  # Otherwise each launch would open a run that this process never hears of.

    def current_run(self) -> Any:
        fluent = sys.modules.get("mlflow.tracking.fluent")
        return getattr(fluent, "active_run", lambda: None)()

    def take_over(self, run: Any, maker: Callable[[], Any]) -> Any:
        return takeover.take_over(run, maker)


def address_of(run_id: str, uri: str) -> Address:
    """A local store is named by its absolute path, so that any folder can reach it."""
    if uri.startswith("sqlite:///") and not uri.startswith(("sqlite:////", "sqlite:///:", "sqlite:///file:")):
        uri = "sqlite:///" + os.path.abspath(uri.removeprefix("sqlite:///"))
    elif re.match(r"file:(?!/)", uri) or not (urlsplit(uri).scheme or uri.startswith("databricks")):
        uri = os.path.abspath(uri.removeprefix("file:"))
    options = {"uri": uri}
    if workspace := os.environ.get(WORKSPACE, "").strip():  # `mlflow.set_workspace` sets it too.
        options["workspace"] = workspace
    return Address(MlflowBackend.kind, MlflowBackend.label, run_id, options)


def _in_current_store(run_id: str) -> Address:
    import mlflow

    return address_of(run_id, mlflow.get_tracking_uri())


def _named(address: Address, run: Any) -> Address:
    address.name = printable(run.info.run_name or "")
    return address


def _at(address: Address, uri: str) -> Address:
    return msgspec.structs.replace(address, options={**address.options, "uri": uri})


def _without_own_retries() -> None:
    """For processes that are ours alone. MLflow's retries would hold one request for minutes."""
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
