"""The user's `define_metric` calls, as W&B holds them.

The series that we add take their key's axis from here. And a run that is reopened has lost its definitions, so they
are repeated from here.
"""

from __future__ import annotations

from typing import Any

import msgspec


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
    """Rank 0 keeps them, and the hub has a copy in the run's address."""

    exact: dict[str, Definition] = {}
    globs: dict[str, Definition] = {}

    def define(self, name: str, definition: Definition, *, overwrite: bool) -> None:
        table = self.globs if name.endswith("*") else self.exact
        table[name] = definition if overwrite else table.get(name, Definition()).extended(definition)

    def axes(self) -> set[str]:
        return {each.axis for each in (*self.exact.values(), *self.globs.values()) if each.axis}

    def of(self, name: str) -> Definition:
        """Where several globs match, W&B chooses at random, and this takes the most specific."""
        if name in self.exact:
            return self.exact[name]
        matches = [glob for glob in self.globs if name.startswith(glob[:-1]) and not name.startswith("_")]
        return self.globs[max(matches, key=len)] if matches else Definition()


def can_define(name: str) -> bool:
    return bool(name) and "*" not in name and not name.startswith("_")
