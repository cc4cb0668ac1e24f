"""Finds wrong numbers in the training itself: values that are not finite, and replicas whose weights differ."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trackmerge.diagnosis.rule import Evidence
from trackmerge.merge.roster import Roster
from trackmerge.model import frames
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Checksum
from trackmerge.model.records import Points, Scope
from trackmerge.model.words import list_ranks

_NONFINITE, _INFINITE = "nonfinite", "infinite everywhere"  # The subjects.
_SETTLING = 3.0  # For the other ranks' losses.
_MAX_WAITING = 256
_TOLERANCE = 1e-6  # Of the weights' norm. Unlike cards may round differently.
_MAX_OPEN_CHECKSUMS = 1_024
_DIVERGENCE_ADVICE = (
    "Replicas part when gradients are not averaged, as when the loop calls model.module, or when a rank changes "
    "its weights, gradients or learning rate alone."
)


class FirstNonfinite:
    """Names the rank and the step at which the run's values stopped being finite. Later ones follow from the first.

    A loss on which `backward` was called tells most, since it is seen in every step. A value that is not finite on
    all ranks at once blames none of them: it may have spread, or be a norm in a step that a GradScaler skips.
    """

    def __init__(self, roster: Roster, config: Config) -> None:
        self._roster = roster
        self._traced: dict[int, frames.FirstNonfinite] = {}  # By rank.
        self._traced_at = 0.0
        self._logged: list[Finding] = []  # These wait while losses are being compared.
        self._first: dict[str, Finding] = {}  # By subject.

    def examine(self, evidence: Evidence) -> list[Finding]:
        if evidence.report and evidence.report.nonfinite:
            self._traced_at = self._traced_at if self._traced else evidence.now
            self._traced[evidence.report.origin.rank] = evidence.report.nonfinite
        if evidence.points is not None and len(self._logged) < _MAX_WAITING:
            self._logged += _logged(evidence.points, len(self._roster.ranks))
        is_early = evidence.now - self._traced_at < _SETTLING and len(self._traced) < len(self._roster.ranks)
        if self._traced and is_early and not evidence.closing:
            return []
        found, self._logged = [*self._logged, *self._from_losses(evidence.wall)], []
        return list(filter(self._is_first, found))

    def _is_first(self, finding: Finding) -> bool:
        earlier, step = self._first.get(finding.subject), finding.step or 0
        if finding.subject == _INFINITE and _NONFINITE in self._first:
            return False
        # A rank that is to blame replaces a value that was everywhere, which may have been harmless.
        if earlier and not (
            step < (earlier.step or 0) or (earlier.rank is None and finding.rank is not None)
        ):
            return False
        self._first[finding.subject] = finding
        return True

    def _from_losses(self, wall: float) -> list[Finding]:
        if not self._traced:
            return []
        order = {
            rank: each.step or 0 if each.update is None else each.update
            for rank, each in self._traced.items()
        }
        first = min(order.values())
        ranks = sorted(rank for rank in order if order[rank] == first)
        # A rank that does not log knows only its count of updates.
        shifts = (each.step - order[rank] for rank, each in self._traced.items() if each.step is not None)
        step = first + max(shifts, default=0)
        is_all = 1 < len(ranks) == len(self._roster.ranks)
        text = (
            f"the loss of {'every rank' if is_all else list_ranks(ranks)} was not finite at step {step}. "
            "That is where it began; later values are in the charts only."
        )
        return [_nonfinite([] if is_all else ranks, wall, step, text, _NONFINITE)]


def _logged(points: Points, world_size: int) -> Iterator[Finding]:
    bounds: list[int] = []
    for index in np.flatnonzero(points.table["nonfinite"])[:_MAX_WAITING].tolist():
        point = points.table[index]
        key = points.keys[point["key"]]
        if key.scope != Scope.USER or key.is_copy:
            continue
        bounds = bounds or points.bounds()
        shares = points.shares[bounds[index] : bounds[index + 1]]
        odd = shares[~np.isfinite(shares["value"])]
        rank, step, value = int(odd["member"][0]), int(point["step"]), float(odd["value"][0])
        is_everywhere = len(odd) == len(shares) and world_size > 1 and (len(odd) > 1 or np.isinf(value))
        if is_everywhere:
            text = f"{key.name!r} was {value} at step {step}, on every rank that logged it, so no rank stands out."
            yield _nonfinite(
                [], float(point["time"]), step, text, _INFINITE if np.isinf(value) else _NONFINITE, key.name
            )
            continue
        others = f", as did {len(odd) - 1} more of the {len(shares)} ranks" if len(odd) > 1 else ""
        text = (
            f"rank {rank} logged {value} for {key.name!r} at step {step}{others}. "
            "This is the run's first value that is not finite; later ones are in the charts only."
        )
        yield _nonfinite([rank], float(point["time"]), step, text, _NONFINITE, key.name)


def _nonfinite(ranks: list[int], time: float, step: int, text: str, subject: str, key: str = "") -> Finding:
    title = f"A value of rank {ranks[0]} is not finite" if ranks else "A value is not finite"
    first = ranks[0] if ranks else None
    return Finding(
        "nonfinite",
        first,
        time,
        step,
        title,
        text,
        tuple(ranks[1:]),
        since_step=step,
        subject=subject,
        key=key,
    )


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
