"""Finds wrong numbers in the training itself: values that are not finite, and replicas whose weights differ."""

from __future__ import annotations

import numpy as np

from trackmerge.diagnosis.rule import Evidence, list_ranks
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Checksum
from trackmerge.model.records import Points, Scope

_TOLERANCE = 1e-6  # Of the weights' norm. Unlike cards may round differently.
_MAX_OPEN_CHECKSUMS = 1_024
_DIVERGENCE_ADVICE = (
    "Replicas part when gradients are not averaged, as when the loop calls model.module, or when a rank changes "
    "its weights, gradients or learning rate alone."
)


class FirstNonfinite:
    """Names the rank that logged the run's first NaN or infinity. Later ones usually follow from the first."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._found: Finding | None = None

    def examine(self, evidence: Evidence) -> list[Finding]:
        if self._found or evidence.points is None:
            return []
        self._found = _first_nonfinite(evidence.points)
        return [self._found] if self._found else []


def _first_nonfinite(points: Points) -> Finding | None:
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


class Divergence:
    """Compares the checksums of a model's replicas. Replicas that differ stay different, so a run has one finding."""

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster
        self._open: dict[str, dict[int, Checksum]] = {}

    def examine(self, evidence: Evidence) -> list[Finding]:
        findings: list[Finding] = []
        if (frame := evidence.report) is None:
            return findings
        for checksum in frame.checksums:
            ranks = self._open.setdefault(checksum.replicas, {})
            ranks[frame.origin.rank] = checksum
            if len(ranks) >= checksum.members:
                findings += self._compare(self._open.pop(checksum.replicas), evidence.wall)
        for name in list(self._open)[:-_MAX_OPEN_CHECKSUMS] if len(self._open) > _MAX_OPEN_CHECKSUMS else ():
            del self._open[name]
        return findings

    def _compare(self, checksums: dict[int, Checksum], wall: float) -> list[Finding]:
        ranks = sorted(checksums)
        first = checksums[ranks[0]]
        if len({(len(each.sums), len(each.scales)) for each in checksums.values()}) > 1:
            return []  # They are of different parameters.
        sums, scales = (np.array([getattr(checksums[r], name) for r in ranks]) for name in ("sums", "scales"))
        sums, scales = (np.nan_to_num(each, nan=1e200, posinf=1e200, neginf=1e200) for each in (sums, scales))
        # If more than half of the values are equal, so is the middle one.
        usual, scale = (np.sort(each, axis=0)[len(ranks) // 2] for each in (sums, scales))
        odd = [ranks[row] for row in np.flatnonzero((np.abs(sums - usual) > _TOLERANCE * scale).any(axis=1))]
        if not odd:
            return []
        when, step = f"after {first.update:,} updates", self._roster.last_step
        if 2 * len(odd) >= len(ranks):
            text = f"{when}, the model's weights differ between {list_ranks(ranks)}, and no majority agrees. "
            return [Finding("divergence", None, wall, step, "The replicas differ", text + _DIVERGENCE_ADVICE)]
        text = f"{when}, the weights on {list_ranks(odd)} differ from those of the other replicas. {_DIVERGENCE_ADVICE}"
        return [
            Finding("divergence", odd[0], wall, step, f"Rank {odd[0]} has diverged", text, tuple(odd[1:]))
        ]
