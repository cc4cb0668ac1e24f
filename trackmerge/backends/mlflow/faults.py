"""Tells an outage of MLflow from a refusal, by its error."""

from __future__ import annotations

import re

from trackmerge.backends.mlflow.limits import is_limit
from trackmerge.backends.writer import Fault

_LASTING = ("RESOURCE_DOES_NOT_EXIST", "UNAUTHENTICATED", "PERMISSION_DENIED", "ENDPOINT_NOT_FOUND")
_PASSING = ("TEMPORARILY_UNAVAILABLE", "RESOURCE_EXHAUSTED", "REQUEST_LIMIT_EXCEEDED")
_OUTAGE = re.compile(
    r"failed with (timeout )?exception|error code (408|429|50[234])|OperationalError|database is locked|QueuePool"
)


def fault_of(error: Exception, *, has_seen_values: bool) -> Fault | None:
    """None if MLflow's own words do not say."""
    code, text = getattr(error, "error_code", ""), str(error)
    if code in _LASTING or isinstance(error, ImportError) or "'active'" in text or "must be in" in text:
        return Fault.LASTING
    # Older clients report a 500 like a failed connection, but one bad value can be its cause.
    if code in _PASSING or (_OUTAGE.search(text) and "too many 500 " not in text) or not has_seen_values:
        return Fault.PASSING
    # The SQL store gives most of its errors as BAD_REQUEST, and a hosted service its limits.
    refuses = code == "INVALID_PARAMETER_VALUE" or (code == "BAD_REQUEST" and is_limit(error))
    return Fault.REFUSED if refuses or re.search(r"error code (400|413|422)", text) else None
