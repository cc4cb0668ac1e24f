import csv

from tests.support import runs

OURS = ("ranks/", "time/", "rate/", "process/", "host/", "gpu/", "system/", "trackmerge/", "health/", "_")


def theirs(run):
    """The keys that the framework and the user wrote."""
    return {key for key in run.keys if not key.lower().startswith(OURS)}


def read_csv(path):
    run = runs.Run()
    with path.open() as file:
        for row in csv.DictReader(file):
            step = int(row.pop("step"))
            for key, text in row.items():
                run.points[key] += [(step, float(text), None)] if text else []
    return run


def assert_same_rows(found, only_wrapped):
    """Each row of the two W&B runs has the same `_step` and keys, apart from those that only the tracker logs."""
    plain, wrapped = (
        [(row["_step"], theirs(run) & row.keys() - only_wrapped) for row in run.rows]
        for run in (found["plain"]["wandb"], found["wrapped"]["wandb"])
    )
    assert plain and [row for row in wrapped if row[1] - {"train/global_step"}] == plain
