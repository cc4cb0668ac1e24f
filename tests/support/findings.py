"""Reads the findings of the runs in a journal folder."""

from pathlib import Path

from trackmerge.journal.attempt import attempts


def findings_in(folder):
    runs = sorted(path for path in Path(folder).glob("*") if path.is_dir())
    records = (record for run in runs for attempt in attempts(run) for record in attempt.records())
    return [finding for record in records for finding in record.findings if finding.text]
