"""Notices that every rank spends much of each step waiting for data."""

from __future__ import annotations

import numpy as np

from trackmerge.diagnosis.rule import Evidence
from trackmerge.merge.roster import Roster
from trackmerge.model.config import Config
from trackmerge.model.records import Finding

_LEAST_SHARE = 0.25
_LEAST_MS = 10.0
_HICCUPS = (
    2  # So many of the worst steps are no evidence. With n workers, every nth step has all the waiting.
)


class InputBound:
    """It blames no rank. The cost is that of the rank which loads quickest."""

    def __init__(self, roster: Roster, config: Config) -> None:
        pass

    def examine(self, evidence: Evidence) -> list[Finding]:
        work = evidence.work
        if work is None or not all("data" in peers.parts for peers in work.groups):
            return []
        data = np.concatenate([each.parts["data"] - each.collecting for each in work.groups], axis=1).clip(0)
        length = np.concatenate([peers.length for peers in work.groups], axis=1)
        usual = np.argsort(data.mean(axis=1))[:-_HICCUPS]
        if data[usual].mean(axis=0).min() < max(_LEAST_SHARE * length[usual].mean(), _LEAST_MS):
            return []
        least, step_time = float(data.mean(axis=0).min()), float(length.mean())
        amount = f"{least:,.0f} ms of each {step_time:,.0f} ms step ({least / step_time:.0%})"
        if all(peers.loader for peers in work.groups):
            text = (
                f"every rank waits for data for at least {amount}. Give the loader more workers, keep them with "
                "persistent_workers=True, or move the data to a faster disk."
            )
        else:
            text = (
                f"every rank spends at least {amount} in the gap before the model is called. No DataLoader was "
                'seen, so all of that is taken for data loading. Put timed("data") around the loading to be sure.'
            )
        title = "The job waits for data"
        return [Finding("input_bound", None, evidence.wall, work.step, title, text, cost=least / step_time)]
