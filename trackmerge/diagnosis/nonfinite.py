"""Names the rank that logged the run's first NaN or infinity."""

from __future__ import annotations

import numpy as np

from trackmerge.diagnosis.rule import Evidence
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.records import Finding, Points, Scope


class FirstNonfinite:
    """Later values that are not finite usually follow from the first, so they raise nothing."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._found: Finding | None = None

    def examine(self, evidence: Evidence) -> list[Finding]:
        if self._found or evidence.points is None:
            return []
        self._found = _first(evidence.points)
        return [self._found] if self._found else []


def _first(points: Points) -> Finding | None:
    for index in np.flatnonzero(points.table["nonfinite"]).tolist():
        point = points.table[index]
        key = points.keys[point["key"]]
        if key.scope != Scope.USER or key.is_copy:
            continue
        shares = points.shares[slice(*points.bounds()[index : index + 2])]
        odd = shares[~np.isfinite(shares["value"])]
        rank, step = int(odd["member"][0]), int(point["step"])
        others = f", as did {len(odd) - 1} more of the {len(shares)} ranks" if len(odd) > 1 else ""
        text = (
            f"rank {rank} logged {odd['value'][0]} for {key.name!r} at step {step}{others}. "
            "This is the run's first value that is not finite; later ones are in the charts only."
        )
        return Finding("nonfinite", rank, float(point["time"]), step, f"Rank {rank} is not finite", text)
    return None
