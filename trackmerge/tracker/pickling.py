"""Packs a tracker's targets for another process, as under `mp.spawn`.

Each target is pickled on its own, and unpickled only by the process that turns out to be rank 0. So a target that
cannot be pickled does no harm to a DataLoader worker or to the other ranks.
"""

from __future__ import annotations

import logging
import pickle
from typing import Any

import msgspec

from trackmerge.backends import registry
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address
from trackmerge.tracker import targets
from trackmerge.tracker.targets import LateMaker, Packed

logger = logging.getLogger(__name__)


def pack(given: Any, config: Config) -> Packed | list[Packed] | None:
    """The result can be given to a new tracker in place of `given`."""
    parts = [_packed(part, config) for part in targets.parts(given)]
    return parts[0] if len(parts) == 1 else parts or None


def _packed(part: Any, config: Config) -> Packed:
    """A failure matters only if the other process needs the target."""
    try:
        return part if isinstance(part, Packed) else Packed(_dump(_portable(part, config)))
    except Exception as error:
        return Packed(failure=f"{type(part).__name__}: {error!r}")


def unpack(given: Any, *, needed: bool) -> Any:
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

    return targets.each(given, unpacked)


def _portable(thing: Any, config: Config) -> Any:
    """What stands for a target in another process: a run's address, or else the object itself."""
    if isinstance(thing, LateMaker):
        return thing.maker
    if targets.is_maker(thing) or isinstance(thing, Address):
        return thing
    if (handle := targets.handle_for(thing, config)) is None:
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
