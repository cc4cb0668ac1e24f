"""Reads a run back from where a user would look."""

import json
import struct
from collections import defaultdict
from pathlib import Path


class Run:
    def __init__(self):
        self.points = defaultdict(list)  # key -> (step, value, time), in the tracker's order

    @property
    def keys(self):
        return {key for key, points in self.points.items() if points}

    def history(self, key):
        return [(step, value) for step, value, _ in self.points[key]]

    def values(self, key):
        return [value for _, value, _ in self.points[key]]

    def times(self, key):
        return [time for _, _, time in self.points[key]]


def read_sink(path):
    run = Run()
    for line in path.read_text().splitlines(True) if path.exists() else []:
        step, time, values = json.loads(line) if line.endswith("\n") else (0, 0, {})
        for key, value in values.items():
            run.points[key].append((step, value, time))
    return run


def read_mlflow(uri):
    """Every run of the store, oldest first. Points are ordered by time, as MLflow orders them."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = []
    for found in client.search_runs(experiments, order_by=["start_time ASC"]):
        run = Run()
        run.client, run.id, run.info, run.data = client, found.info.run_id, found.info, found.data
        for key in found.data.metrics:
            metrics = sorted(client.get_metric_history(run.id, key), key=lambda m: (m.timestamp, m.step))
            run.points[key] = [(metric.step, metric.value, metric.timestamp / 1000) for metric in metrics]
        runs.append(run)
    return runs


def family(runs):
    """The one MLflow run that has no parent, and its children by their names without the job's."""
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {
        run.info.run_name.removesuffix(f" of {parent.info.run_name}"): run
        for run in runs
        if run.data.tags.get("mlflow.parentRunId") == parent.id
    }
    assert len(children) == len(runs) - 1, "two children have one name"
    assert all(child.info.run_name != name for name, child in children.items()), "one lacks its job's name"
    return parent, children


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := 32768 - position % 32768) < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4) and position <= len(data):
            yield Record.FromString(payload)
            payload = b""


def wandb_run(rows, axes=None):
    """A point's step is that of the axis which trackmerge has given its key, or else a framework's, or W&B's own.

    Without the run's `axes`, a key's own axis or ours is taken wherever a row has it.
    """
    run = Run()
    run.rows = rows
    for row in rows:
        for key, value in row.items():
            if axes is not None:
                ours = [axes[key]] if axes.get(key, "").startswith("trackmerge/") else []
            elif key.startswith(("gpu/", "process/", "host/")):
                ours = ["trackmerge/seconds"]
            else:
                ours = [f"trackmerge/step/{key}", "trackmerge/step"]
            found = (*ours, "trainer/global_step", "train/global_step", "_step")
            step = next((row[axis] for axis in found if axis in row), None)
            run.points[key].append((step, value, row.get("_timestamp")))
    return run


def read_wandb(folder, run_id="*"):
    """All offline files below a folder as one run, with `records`, `ids`, `axes`, `system` and `exit_codes`."""
    # A companion comes last, since it has the corrections.
    paths = sorted(Path(folder).rglob(f"run-{run_id}.wandb"), key=lambda p: (p.stem.endswith("-ranks"), p))
    records = [record for path in paths for record in wandb_records(path)]
    of = lambda kind: [getattr(record, kind) for record in records if record.HasField(kind)]  # noqa: E731
    axes = {
        metric.name or metric.glob_name: metric.step_metric for metric in of("metric") if metric.step_metric
    }
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        for history in of("history")
    ]
    run = wandb_run(rows, axes)
    run.records, run.ids, run.axes = records, {record.run_id for record in of("run")}, axes
    run.system = Run()
    for stats in of("stats"):
        for item in stats.item:
            time = stats.timestamp.ToMicroseconds() / 1e6
            run.system.points[item.key].append((None, json.loads(item.value_json), time))
    run.exit_codes = [record.exit_code for record in of("exit")]
    return run


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    run = Run()
    run.texts = events.Tags()["tensors"]
    for key in events.Tags()["scalars"]:
        run.points[key] = [(event.step, event.value, event.wall_time) for event in events.Scalars(key)]
    return run
