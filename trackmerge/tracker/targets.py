"""The shapes that `wrap` takes: one run, a callable that makes one, a list of these, or None."""

from __future__ import annotations

import functools
import logging
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from trackmerge.backends import registry
from trackmerge.backends.handle import RunHandle
from trackmerge.backends.optional import GlobalRun
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.model.records import Outcome

logger = logging.getLogger(__name__)


class Packed(NamedTuple):
    """One target on its way to another process: its pickle, or the reason why it has none."""

    data: bytes = b""
    failure: str = ""


def is_single(thing: object) -> bool:
    return isinstance(thing, RunHandle | Address | Packed) or registry.backend_for(thing) is not None


def is_maker(thing: object) -> bool:
    return callable(thing) and not is_single(thing)


def is_list(thing: object) -> bool:
    return isinstance(thing, list | tuple) and not is_single(thing)


def parts(given: Any) -> list[Any]:
    """The single targets and callables in `given`. Anything that cannot be one raises."""
    if is_list(given):
        return [part for item in given for part in parts(item)]
    if given is None or is_single(given) or is_maker(given):
        return [] if given is None else [given]
    raise TypeError(
        f"trackmerge: cannot wrap {type(given).__name__!r}. Give a W&B or MLflow run, a SummaryWriter, an "
        "object with a write(rows) method, a list of these, or a callable that returns one."
    )


def each(given: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every part. A list in which nothing changes stays the same object."""
    if not is_list(given):
        return change(given)
    changed = [each(item, change) for item in given]
    return given if all(new is old for new, old in zip(changed, given, strict=True)) else changed


def handle_for(thing: Any, config: Config) -> RunHandle | None:
    """None for a run that records nothing."""
    if isinstance(thing, RunHandle):
        return thing
    if isinstance(thing, Address):
        return registry.backend_of(thing).reopen(thing, config)
    backend = registry.backend_for(thing)
    return backend.open(thing, config) if backend else None


class LateMaker:
    """A callable that is called later than `wrap`. Meanwhile the user's own calls may have started a run."""

    def __init__(self, maker: Callable[[], Any]) -> None:
        self.maker, self._before = maker, _current_runs()

    def __call__(self) -> Any:
        maker = self.maker
        for backend, run in _current_runs().items():
            if run is not self._before.get(backend):
                maker = functools.partial(backend.take_over, run, maker)
        return maker()


def _current_runs() -> dict[GlobalRun, Any]:
    backends = [backend for backend in registry.BACKENDS if isinstance(backend, GlobalRun)]
    return {backend: run for backend in backends if (run := backend.current_run()) is not None}


def watch_early(given: Any, config: Config, on_finish: Callable[[RunHandle, Outcome], None]) -> Any:
    """`given`, made ready for the user's own calls on their tracker, which may come before the first log."""

    def watched(thing: Any) -> Any:
        if is_maker(thing):
            return LateMaker(thing)
        backend = registry.backend_for(thing)
        if config.disabled or not (isinstance(backend, GlobalRun) and backend.intercepts_calls):
            return thing
        handle = backend.open(thing, config)
        if handle is None or handle.follower is None:
            return thing
        handle.follower.watch(functools.partial(on_finish, handle))
        return handle

    return each(given, watched)


def packed(part: Any, config: Config) -> Packed:
    """A failure matters only if the other process needs the target."""
    try:
        return part if isinstance(part, Packed) else Packed(_dump(_portable(part, config)))
    except Exception as error:
        return Packed(failure=f"{type(part).__name__}: {error!r}")


def arrived(given: Any, *, needed: bool) -> Any:
    """Unpacks what has come from another process. Only rank 0 needs it."""

    def unpacked(part: Any) -> Any:
        if not isinstance(part, Packed):
            return part
        if needed and part.failure:
            logger.warning(
                "trackmerge: a target could not be passed to this process (%s), so its values go to the "
                "journal only. Call wrap inside each process, or give it a module-level function.",
                part.failure,
            )
        return pickle.loads(part.data) if needed and part.data else None

    return each(given, unpacked)


def _portable(thing: Any, config: Config) -> Any:
    """What stands for a target in another process: a run's address, or else the object itself."""
    if isinstance(thing, LateMaker):
        return thing.maker
    if is_maker(thing) or isinstance(thing, Address):
        return thing
    if (handle := handle_for(thing, config)) is None:
        return None
    if not registry.backend_of(handle.address).reopens:
        return handle.wrapped
    return msgspec.structs.replace(handle.address, owned=False)


def _dump(thing: Any) -> bytes:
    try:
        return pickle.dumps(thing)
    except (pickle.PicklingError, AttributeError):
        import cloudpickle

        return bytes(cloudpickle.dumps(thing))
