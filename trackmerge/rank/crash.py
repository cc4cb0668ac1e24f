"""Describes the error with which a rank ends, or is about to."""

from __future__ import annotations

import linecache
import sys
import time
import traceback

from trackmerge.model.code import is_users
from trackmerge.model.frames import Crash
from trackmerge.model.notices import FailOpen
from trackmerge.model.redaction import printable, without_credentials
from trackmerge.probes import cuda
from trackmerge.rank.threads import without_collection

_HEAD, _TAIL = 800, 2_200  # Characters of a long traceback. W&B and MLflow cut a text off after 4,000.
_HEADLINE = 150
_MAX_CHAIN = 32
_MEETING = 0.5  # For the training thread to run into a CUDA error that another thread has met first.


def uncaught() -> BaseException | None:
    """The error that has ended the program. A prompt or notebook keeps its last one long after, so there is none."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def before_abort(training_thread: int) -> BaseException | None:
    """The CUDA error, if any, for which torch is aborting the process. Only the aborting thread may call it.

    The training thread's own exception is preferred, since its traceback shows the user's code.
    """
    if (of_card := cuda.error()) is None:
        return None
    deadline = time.monotonic() + _MEETING
    while time.monotonic() < deadline:
        handled = without_collection(sys._current_exceptions).get(training_thread)
        own = (handled[1] if isinstance(handled, tuple) else handled) or uncaught()
        if isinstance(own, RuntimeError):
            return own
        time.sleep(0.01)
    return of_card.with_traceback(None)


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
    crash.summary, crash.in_communication = _clean(crash.summary), _is_communication(chain[-1])
    crash.out_of_memory = any(map(_is_out_of_memory, chain))
    # A failed kernel makes cuBLAS, NCCL or the next call fail, each in its own words. The card still knows why.
    of_card = str(cuda.error() or "").partition("\n")[0] if isinstance(chain[-1], RuntimeError) else ""
    crash.in_communication &= not of_card
    if with_traceback:
        told = traceback.TracebackException.from_exception(error)
        crash.summary = _headline(_clean("".join(told.format_exception_only())))
        if of_card not in crash.summary:
            crash.summary += f" Its card had failed with: {_clean(of_card)[:200]}"
        crash.line = next(filter(None, map(_users_line, chain)), "")
        crash.traceback = _shortened(_clean("".join(told.format())))


def _users_line(error: BaseException) -> str:
    """The innermost one."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if is_users(file, str(frame.f_globals.get("__name__"))):
            source = _headline(_clean(linecache.getline(file, line)))
            return _clean(f"{file}:{line}, in {frame.f_code.co_name}") + f": {source}" * bool(source)
    return ""


def _shortened(text: str) -> str:
    """Without its middle. It is cut between lines, or in a very long line between words."""
    if len(text) <= _HEAD + _TAIL:
        return text
    head, tail = text[:_HEAD], text[-_TAIL:]
    head = head.rpartition("\n")[0] or head.rpartition(" ")[0] or head
    tail = tail.partition("\n")[2] or tail.partition(" ")[2] or tail
    return f"{head}\n  [...]\n{tail}"


def _headline(message: str) -> str:
    """As many whole lines as are short enough together, or else the first words."""
    first, *more = (" ".join(line.split()) for line in message.splitlines() or [""])
    while more and len(first) + len(more[0]) < _HEADLINE:
        first = f"{first} {more.pop(0)}".rstrip()
    return first if len(first) <= 2 * _HEADLINE else first[: 2 * _HEADLINE].rsplit(" ", 1)[0] + " [...]"


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("torch.cuda"), "OutOfMemoryError", ()))


def _is_communication(error: BaseException) -> bool:
    """Gloo raises a plain RuntimeError, which it stamps with the place in its transport that failed."""
    of_torch = getattr(sys.modules.get("torch.distributed"), "DistError", ())
    stamped = type(error) is RuntimeError and any("gloo/transport/" in str(part) for part in error.args)
    return stamped or isinstance(error, of_torch)


def _clean(text: str) -> str:
    return "\n".join(map(printable, without_credentials(text).rstrip().split("\n")))
