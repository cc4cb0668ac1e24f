"""Reads the findings of the runs in a journal folder."""

from pathlib import Path

from trackmerge.journal.attempt import attempts
from trackmerge.model.findings import latest


def findings_in(folder):
    runs = sorted(path for path in Path(folder).glob("*") if path.is_dir())
    found = (
        latest(finding for record in attempt.records() for finding in record.findings)
        for run in runs
        for attempt in attempts(run)
    )
    return [finding for own in found for finding in own if finding.text and not finding.is_withdrawn]
