"""The user's `define_metric` calls, as W&B would hold them if trackmerge defined nothing.

A key with no axis of its own is charted against `_step`, which counts rows in a wrapped run. So we put it on
`trackmerge/step`. That takes an exact definition, and W&B applies no glob to a key that has one. Ours must
therefore repeat what the user's would have said.
"""

from __future__ import annotations

from typing import Any

import msgspec

from trackmerge.model import keys

CALL = "trackmerge/call"  # An axis that is never written. Merged values that agree on it belong in one row.


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `define_metric` has said about one key or glob."""

    axis: str = ""
    sync: bool = False  # A row that lacks the axis gets its latest value.
    hidden: bool = False
    summary: tuple[str, ...] = ()

    def extended(self, later: Definition) -> Definition:
        summary = (
            tuple(sorted({*self.summary} - {"none"} | {*later.summary})) if later.summary else self.summary
        )
        return Definition(
            later.axis or self.axis, self.sync or later.sync, self.hidden or later.hidden, summary
        )

    def apply(self, run: Any, name: str, *, overwrite: bool) -> None:
        summary = ",".join(self.summary) or None
        run.define_metric(
            name,
            self.axis or None,
            step_sync=self.sync,
            hidden=self.hidden,
            summary=summary,
            overwrite=overwrite,
        )


class Definitions(msgspec.Struct, omit_defaults=True):
    """Rank 0 keeps them, and the hub has a copy. `placed` lists the keys that rank 0 defines in the run.

    W&B stops working out a key's maximum and the like when the user writes to its summary, until the key is
    defined again. Such keys are `overridden`. A summary of "none" goes on applying.
    """

    exact: dict[str, Definition] = {}
    globs: dict[str, Definition] = {}
    placed: set[str] = set()
    overridden: set[str] = set()

    def define(self, name: str, definition: Definition, *, overwrite: bool) -> None:
        table = self.globs if name.endswith("*") else self.exact
        table[name] = definition if overwrite else table.get(name, Definition()).extended(definition)
        self.overridden.discard(name)

    def axes(self) -> set[str]:
        return {each.axis for each in (*self.exact.values(), *self.globs.values()) if each.axis}

    def logged(self, name: str) -> Definition:
        """A glob takes hold of a key when that is next logged. Returns what then applies."""
        if name not in self.exact and (matches := self._matching(name)):
            self.exact[name] = matches[0]
            if len(matches) > 1:
                self.placed.add(name)  # W&B would choose among them at random.
        return self.exact.get(name, Definition())

    def theirs(self, name: str) -> Definition:
        """For a key that rank 0 has not logged, what will apply once it is."""
        unseen = [] if name in self.placed else self._matching(name)
        found = self.exact.get(name) or next(iter(unseen), Definition())
        stopped = name in self.overridden and "none" not in found.summary
        return msgspec.structs.replace(found, summary=()) if stopped else found

    def wanted(self, name: str, *, sync: bool = False) -> Definition:
        """The user's, on our axis if it has none.

        A row of a placed key brings its axis along. Without `sync`, W&B is kept from giving it a later value.
        """
        theirs = self.theirs(name)
        sync = bool(theirs.axis) and theirs.sync and (sync or name not in self.placed)
        return msgspec.structs.replace(theirs, axis=theirs.axis or keys.STEP_AXIS, sync=sync)

    def _matching(self, name: str) -> list[Definition]:
        """The most specific first."""
        found = [glob for glob in self.globs if name.startswith(glob[:-1]) and not name.startswith("_")]
        return [self.globs[glob] for glob in sorted(found, key=len, reverse=True)]


def can_define(name: str) -> bool:
    return bool(name) and "*" not in name and not name.startswith("_")
