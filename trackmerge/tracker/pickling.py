"""Carries a tracker to another process. Within one process, a copy is the same tracker."""

from __future__ import annotations

from typing import NamedTuple

from trackmerge.model.config import Config
from trackmerge.tracker import targets
from trackmerge.tracker.lifecycle import Lifecycle, State, living
from trackmerge.tracker.targets import Packed


class Pickled(NamedTuple):
    """All that the other process needs to make its own life cycle."""

    token: str
    name: str
    config: Config
    parts: list[Packed]
    inert: bool


def pack(lifecycle: Lifecycle) -> Pickled:
    lifecycle.handed_on = True
    binding, config = lifecycle.binding, lifecycle.config
    given = binding.opened.handles if binding and binding.opened else lifecycle.given
    parts = [targets.packed(part, config) for part in targets.parts(given)]
    # A process that a rank starts is no rank itself.
    inert = not lifecycle.is_open or (binding is not None and binding.who.world_size > 1)
    return Pickled(lifecycle.token, f"{lifecycle.name}-copy", config, parts, inert)


def unpack(pickled: Pickled) -> Lifecycle:
    if known := living.get(pickled.token):
        return known
    given = pickled.parts[0] if len(pickled.parts) == 1 else pickled.parts or None
    lifecycle = Lifecycle(given, pickled.config, pickled.name, pickled.token)
    if pickled.inert:
        lifecycle.enter(State.INERT)
    return lifecycle
