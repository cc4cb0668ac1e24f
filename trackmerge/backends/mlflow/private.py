"""The private names of MLflow that we use, and the check that all are there. Each use has a fallback."""

from __future__ import annotations

import pkgutil
from typing import Any

from trackmerge.model.notices import Once

# What may go wrong without each.
_NAMES = {
    "mlflow.tracking.fluent:_active_run_stack": "exiting may be slow during an outage",
    "mlflow.utils.validation:_validate_metric": "more keys may be renamed than need be",
    "mlflow.tracking.request_header.registry:resolve_request_headers": "the hub may lack your headers",
    "mlflow.tracking.request_header.registry:_request_header_provider_registry": "the hub may lack your headers",
    "mlflow.tracking.request_auth.registry:fetch_auth": "the hub may lack your login",
    "mlflow.utils.databricks_utils:get_databricks_host_creds": "the hub may lack your login",
    "mlflow.utils.credentials:get_default_host_creds": "the saved view may not suit the server",
    "mlflow.utils.rest_utils:http_request": "the saved view may not suit the server",
}
_once = Once()


def check() -> None:
    """Warns once if this release lacks any."""
    if missing := [name for name in _NAMES if not _exists(name)]:
        _once.warn(
            "this version of MLflow is not one that trackmerge knows (it lacks %s), so %s. Your own calls go "
            "straight to it, as always. Upgrade trackmerge.",
            ", ".join(name.replace(":", ".") for name in missing),
            ", and ".join(dict.fromkeys(map(_NAMES.__getitem__, missing))),
        )


def active_runs() -> list[Any]:
    """This thread's stack of runs, which MLflow has no public way to change. Empty if it has moved."""
    from mlflow.tracking import fluent

    stack: Any = getattr(fluent, "_active_run_stack", [])
    return stack if isinstance(stack, list) else stack.get()


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
