"""Describes the error with which a rank ends."""

from __future__ import annotations

import sys
import traceback

from trackmerge.model.frames import Crash
from trackmerge.model.notices import FailOpen
from trackmerge.model.redaction import printable, without_credentials

_HEAD, _TAIL = 1_000, 2_400  # Characters of a long traceback. W&B and MLflow cut a text off after 4,000.
_MAX_CHAIN = 32


def describe(error: BaseException, now: float, *, with_traceback: bool) -> Crash:
    """Without the traceback only the error's type is told, since its message may be as private."""
    if isinstance(error, SystemExit) and error.__context__ is not None:  # As in torch's `spawn`.
        error = error.__context__
    crash = Crash(now, type(error).__name__)
    with FailOpen("the description of the error"):
        _add_details(crash, error, with_traceback)
    return crash


def _add_details(crash: Crash, error: BaseException, with_traceback: bool) -> None:
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and len(chain) < _MAX_CHAIN:
        chain.append(earlier)
    torch = sys.modules.get("torch")
    out_of_memory = getattr(getattr(torch, "cuda", None), "OutOfMemoryError", ())
    crash.summary, crash.in_communication = _clean(crash.summary), _is_communication(chain[-1])
    crash.out_of_memory = any(isinstance(each, out_of_memory) for each in chain)
    if with_traceback:
        told = traceback.TracebackException.from_exception(error)
        crash.summary = " ".join(_clean("".join(told.format_exception_only())).split())[:300]
        text = _clean("".join(told.format()))
        crash.traceback = text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]}\n  [...]\n{text[-_TAIL:]}"


def _is_communication(error: BaseException) -> bool:
    """Gloo raises a plain RuntimeError, which it stamps with the place in its transport that failed."""
    of_torch = getattr(sys.modules.get("torch.distributed"), "DistError", ())
    stamped = type(error) is RuntimeError and any("gloo/transport/" in str(part) for part in error.args)
    return stamped or isinstance(error, of_torch)


def _clean(text: str) -> str:
    return "\n".join(map(printable, without_credentials(text).rstrip().split("\n")))
