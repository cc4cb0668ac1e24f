"""Carries what lets rank 0 into an MLflow server over to the hub, and keeps it fresh.

It may lie in variables that the job renews, or exist only inside the process: a header provider or an auth
plugin that the script has registered, or a notebook's token. The hub gets the variables, and the headers that
rank 0 would send.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any

from trackmerge.model.redaction import keep_secret, secrets_in

_VARIABLES = ("MLFLOW_TRACKING_", "DATABRICKS_", "AWS_", "AZURE")
_HEADER = "header:"
_REFRESH = 2.0
_PATIENCE = 1.0


class Source:
    """In rank 0. A provider may use the network, so it is asked on a thread of its own."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._held: dict[str, str] = {}
        self._asked = -_REFRESH
        self._asking: threading.Thread | None = None

    def current(self, *, fresh: bool) -> dict[str, str]:
        due = fresh or time.monotonic() - self._asked >= _REFRESH
        if due and not (self._asking and self._asking.is_alive()):
            self._asked = time.monotonic()
            self._asking = threading.Thread(target=self._ask, name="trackmerge-credentials", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread can start at exit.
                self._asking.start()
        if fresh and self._asking and self._asking.is_alive():
            self._asking.join(_PATIENCE)
        return {**_variables(), **self._held}

    def _ask(self) -> None:
        # These are MLflow's private names. Without them, the variables still reach the hub.
        with contextlib.suppress(Exception):
            from mlflow.tracking.request_header.registry import resolve_request_headers

            held = {_HEADER + name: str(value) for name, value in resolve_request_headers().items()}
            self._held = {**held, **self._of_auth_plugin(), **self._of_databricks()}

    def _of_auth_plugin(self) -> dict[str, str]:
        from mlflow.tracking.request_auth.registry import fetch_auth
        from requests import Request

        name = os.environ.get("MLFLOW_TRACKING_AUTH")
        if not name or not self._uri.startswith("http") or (auth := fetch_auth(name)) is None:
            return {}
        signed = Request("GET", self._uri, auth=auth).prepare()  # It is not sent.
        return {_HEADER + header: str(value) for header, value in signed.headers.items()}

    def _of_databricks(self) -> dict[str, str]:
        if self._uri != "databricks":
            return {}  # A named profile is in a file, which the hub reads itself.
        from mlflow.utils.databricks_utils import get_databricks_host_creds

        found = get_databricks_host_creds(self._uri)
        return {"DATABRICKS_HOST": found.host, "DATABRICKS_TOKEN": found.token} if found.token else {}


class _Headers:
    """A request header provider for the hub, in the shape that MLflow's registry takes."""

    given: dict[str, str] = {}  # noqa: RUF012  The registry makes the instance, so they belong to the class.
    # The headers that MLflow adds here by itself, and would join with ours.
    own: frozenset[str] | None = None

    def in_context(self) -> bool:
        return True

    def request_headers(self) -> dict[str, str]:
        return {name: value for name, value in self.given.items() if name not in (self.own or ())}


def adopt(credentials: dict[str, str]) -> None:
    """In the hub, whose environment is ours alone."""
    headers = {name.removeprefix(_HEADER): v for name, v in credentials.items() if name.startswith(_HEADER)}
    variables = {name: value for name, value in credentials.items() if not name.startswith(_HEADER)}
    keep_secret([*secrets_in(variables), *(word for value in secrets_in(headers) for word in value.split())])
    for name in _variables().keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    _Headers.given = headers


def send_headers() -> None:
    """Call it in the hub once MLflow is loaded."""
    if _Headers.own is None:
        with contextlib.suppress(ImportError, AttributeError):
            from mlflow.tracking.request_header import registry

            _Headers.own = frozenset(registry.resolve_request_headers())
            providers: Any = registry._request_header_provider_registry
            providers.register(_Headers)


def _variables() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in list(os.environ) if name.startswith(_VARIABLES)}
