"""Closes open trackers however the process ends, and leaves its signal handlers and exit code as they were.

A normal end or an uncaught error reaches us through `atexit`, or through multiprocessing's finalizers. SIGTERM
reaches us through `sigterm.py`. A forked child forgets its parent's trackers, so that it does not close them.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from trackmerge.model.records import Outcome
from trackmerge.rank import crash
from trackmerge.rank.context import RankContext
from trackmerge.tracker import sigterm
from trackmerge.tracker.sigterm import Effect, SigtermWatcher

SIGNAL_FLUSH = 5.0  # The user's own handler has a checkpoint to save, so it is not kept waiting for long.
EXIT_CODE_OF_A_STALL = 75  # EX_TEMPFAIL
_GRACE = 2.0
_FOR_EXIT_HOOKS = 20.0


class Hooks(NamedTuple):
    """What the end of a process, a signal and a fork need of one tracker."""

    close_timeout: float
    close: Callable[[Outcome, bool], None]  # The flag says that the interpreter is exiting.
    interrupt: Callable[[], None]  # Delivers what has been logged, and stays open.
    disown: Callable[[], None]  # Called in a forked child.


_open: list[Hooks] = []
_signalled: list[Hooks] = []  # Those of them that were open when a SIGTERM came.
_finalizing: set[int] = set()  # The processes in which our multiprocessing finalizer is registered.
_watcher: SigtermWatcher | None = None
_lets_exit_finish = False
last_exit: Callable[[], SystemExit | None] = lambda: None  # noqa: E731  Under `trackmerge run`, the one that ends it.


def outcome_of(error: BaseException | None) -> Outcome:
    if isinstance(error, KeyboardInterrupt) or dying():
        return "killed"
    if (
        error is None
        or isinstance(error, GeneratorExit | StopIteration)
        or (isinstance(error, SystemExit) and not error.code)
    ):
        return "finished"
    return "failed"


def note_crash(context: RankContext) -> None:
    """If an error is ending the job, the rank's last frame tells the hub of it."""
    error = _current_error()
    is_bare_exit = error is last_exit() and error is not None and error.__context__ is None
    if error and outcome_of(error) == "failed" and not is_bare_exit:
        context.report_crash(error)


def _current_error() -> BaseException | None:
    """The exception that is being handled, or that has ended the program."""
    return sys.exc_info()[1] or crash.uncaught() or last_exit()


def signalled(tracker: Hooks) -> bool:
    """A SIGTERM came while this tracker was open, so its run ends as killed."""
    return tracker in _signalled


def dying() -> bool:
    """A signal or a stall will end the process as soon as the trackers have closed, and no exit hook will run."""
    return bool(end_for_stall.cache_info().currsize) or (_watcher is not None and _watcher.dying)


def add(tracker: Hooks) -> None:
    """Call it once the run is open. Exit hooks run last in, first out, and ours must precede the tracker's."""
    if tracker not in _open:
        _open.append(tracker)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if os.getpid() not in _finalizing and multiprocessing.parent_process():
        # A child of multiprocessing may leave through os._exit, which skips atexit.
        _finalizing.add(os.getpid())
        multiprocessing.util.Finalize(None, close_all, args=(False,), exitpriority=100)


def watch_signals() -> None:
    global _watcher
    if _watcher is None and threading.current_thread() is threading.main_thread():
        # With no descriptor or thread to spare, SIGTERM costs what SIGKILL does.
        with contextlib.suppress(OSError, RuntimeError):
            _watcher = SigtermWatcher(_on_sigterm)


def let_exit_finish() -> None:
    """Call it at exit, if a tracker's library stores its last rows in an exit hook that is still to run.

    A launcher sends SIGTERM when another rank has exited with an error, which is often just now. The process is ending
    anyway, so the signal waits for that.
    """
    global _lets_exit_finish
    _lets_exit_finish = True
    sigterm.keep_closing()


def remove(tracker: Hooks) -> None:
    global _watcher
    for trackers in (_open, _signalled):
        if tracker in trackers:
            trackers.remove(tracker)
    if not _open and _watcher and not (_watcher.dying or _lets_exit_finish) and _watcher.uninstall():
        _watcher = None


def _at_exit() -> None:
    close_all(True)
    if isinstance(crash.uncaught(), KeyboardInterrupt):
        # Python notes that it should die of SIGINT, but any `exec` or `eval` erases the note, and importing a
        # module may run one. This writes it again.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def close_all(at_exit: bool = False) -> None:
    outcome = outcome_of(_current_error())
    for tracker in list(_open):
        tracker.close(outcome, at_exit)


def _on_sigterm(effect: Effect) -> None:
    if effect is not Effect.NONE:
        _signalled[:] = _open
    _finish_all("killed" if effect is Effect.FATAL else None)
    if effect is Effect.FATAL and _lets_exit_finish:
        time.sleep(_FOR_EXIT_HOOKS)


def _finish_all(outcome: Outcome | None) -> None:
    """Without an `outcome` the trackers stay open. The main thread may hold a lock, so each one has a deadline."""
    workers = []
    for tracker in list(_open):
        work = functools.partial(tracker.close, outcome, False) if outcome else tracker.interrupt
        timeout = tracker.close_timeout if outcome else min(tracker.close_timeout, SIGNAL_FLUSH)
        try:
            (worker := threading.Thread(target=work, daemon=True)).start()
        except RuntimeError:  # No thread can start, so the work is done here, with no deadline.
            work()
        else:
            workers.append((worker, time.monotonic() + timeout + _GRACE))
    for worker, deadline in workers:
        worker.join(max(deadline - time.monotonic(), 0))


@functools.cache
def end_for_stall() -> None:
    """The training thread is stuck, so another one delivers the values and ends the process."""

    def end() -> None:
        began = time.monotonic()
        _finish_all("failed")
        # The other ranks hear the order within a frame or two. Until then, this one's end would give them errors.
        time.sleep(max(began + _GRACE - time.monotonic(), 0))
        for stream in (sys.stdout, sys.stderr):
            threading.Thread(target=stream.flush, daemon=True).start()
        time.sleep(0.1)
        os._exit(EXIT_CODE_OF_A_STALL)

    # Python must wait for it, in case an error ends the training thread first.
    threading.Thread(target=end, name="trackmerge-exit", daemon=False).start()


def _in_forked_child() -> None:
    """The child must not close what its parent has opened, and its signals must not reach the parent's watcher."""
    global _watcher
    inherited = list(_open)
    _open.clear()
    _signalled.clear()
    sigterm.forget_threads()
    if _watcher:
        _watcher.uninstall()
        _watcher = None
    for tracker in inherited:
        tracker.disown()


os.register_at_fork(after_in_child=_in_forked_child)
