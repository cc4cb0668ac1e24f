"""W&B's private or renamed parts, apart from the messages in `channel.py`, and the check that all are there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import operator
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

SERVICE = "WANDB_SERVICE"
# Paths from a run object. Where releases differ, any one of those between bars will do.
_OF_A_RUN = (
    "_interface._publish|_backend.interface._publish",
    "_finish",
    "_is_attached",
    "_set_run_obj",
    "_telemetry_obj.feature.metric",
    "summary._get_current_summary_callback",
    "summary._as_dict",
)


def missing(run: Any) -> list[str]:
    """The private names that this release of W&B lacks."""
    import wandb

    names = [f"Run.{paths.partition('|')[0]}" for paths in _OF_A_RUN if not _has(run, paths)]
    return names + ["wandb._attach"] * (not _has(wandb, "attach|_attach"))


def _has(thing: Any, paths: str) -> bool:
    for path in paths.split("|"):
        with contextlib.suppress(AttributeError, KeyError):  # A summary looks for a key of that name.
            operator.attrgetter(path)(thing)
            return True
    return False


@contextlib.contextmanager
def keeping_resume_file(folder: str) -> Iterator[None]:
    """`resume="auto"` depends on this file. W&B deletes it when any process attaches to, opens or finishes a run."""
    kept = {}
    for path in Path(folder).glob("*wandb/wandb-resume.json"):
        with contextlib.suppress(OSError):
            kept[path] = path.read_bytes()
    try:
        yield
    finally:
        for path, content in kept.items():
            with contextlib.suppress(OSError), path.open("xb") as file:
                file.write(content)


def attach(run_id: str, folder: str) -> Any:
    import wandb

    with keeping_resume_file(folder), keeping_resume_file(os.environ.get("WANDB_DIR", ".")):
        (ids := _attaching()).add(run_id)
        try:
            return (getattr(wandb, "attach", None) or vars(wandb)["_attach"])(run_id)
        finally:
            ids.discard(run_id)


def silence() -> None:
    """Keeps W&B from printing, in a process that is ours alone."""
    import wandb

    with contextlib.suppress(AttributeError):
        wandb.setup()
        wandb.termsetup(wandb.Settings(silent=True), logging.getLogger("wandb"))


@functools.cache
def _attaching() -> set[str]:
    """Runs whose summary W&B must leave alone. Attaching would set it back to what it was when they resumed."""
    ids: set[str] = set()
    kind = importlib.import_module("wandb.sdk.wandb_run").Run
    original: Any = getattr(kind, "_set_run_obj", None)

    def take_record(run: Any, record: Any) -> None:
        if record.run_id in ids:
            record.ClearField("summary")
        original(run, record)

    kind._set_run_obj = take_record
    return ids


def before_finish(run: Any, callback: Callable[[int | None], None]) -> Callable[[], None]:
    """Calls back with the exit code while the run can still be logged to. Returns a function that undoes it."""
    # `with run:` and `finish()` both end in `_finish`.
    name = "_finish" if hasattr(run, "_finish") else "finish"
    original = getattr(run, name)

    def finish(exit_code: int | None = None, *args: Any, **kwargs: Any) -> Any:
        callback(exit_code)
        return original(exit_code, *args, **kwargs)

    setattr(run, name, finish)
    return lambda: setattr(run, name, original)


def quiet_settings(**settings: Any) -> Any:
    """For a run that is reopened only to add rows: it must not describe this process as the job."""
    import wandb

    settings |= dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
    return wandb.Settings(console="off", silent=True, disable_git=True, save_code=False, **settings)


def discard(run_id: str) -> None:
    """The service keeps a run whose opening has failed, and would refuse every further try as a duplicate."""
    with contextlib.suppress(Exception):  # Then the values wait for `trackmerge sync`.
        service = importlib.import_module("wandb.sdk.wandb_setup").singleton().ensure_service()
        # The service of an older release waits for the run's open requests and its exit, and so would never end.
        with contextlib.suppress(AttributeError):
            interface = service.make_interface(run_id)
            for request in list(service._mailbox._handles):
                interface.publish_cancel(request)
            interface.publish_exit(1)
        service.inform_finish(run_id)


def lightning_axis(logger: Any) -> str:
    """The key to which Lightning's `WandbLogger` binds every other."""
    from_tensorboard = getattr(logger, "_wandb_init", {}).get("sync_tensorboard")
    return "global_step" if from_tensorboard else "trainer/global_step"


def is_hang_up(error: Exception) -> bool:
    """Whether the connection to W&B's service has closed. Its client then gives up the answers that it awaits."""
    return isinstance(error, ConnectionError) or type(error).__name__ in (
        "HandleAbandonedError",
        "MailboxClosedError",
    )


def service_is_up() -> bool:
    """Whether the process that `WANDB_SERVICE` names still takes connections. If the form is unknown, it does."""
    parts = os.environ.get(SERVICE, "").split("-", 3)
    try:
        if parts[2] == "unix":
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(parts[3])
        else:
            socket.create_connection(("127.0.0.1", int(parts[3].split("-")[1])), 1.0).close()
    except (IndexError, ValueError):
        return True
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True
