"""What a job adds to each tracker and to the journal in a day, and what that does to MLflow's `log_model`.

The job has 8 GPUs and logs 20 keys at one step a second, with its phases timed and default settings. The counts come
from the real thinner, driven through whole days. Sizes on disk are scaled up from a sample of what it lets through.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import sqlite3
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support import inside
from tests.support.simulation import EPOCH, Simulation, any_sink
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.backends.wandb.handle import WandbHandle
from trackmerge.backends.wandb.ordered_writer import OrderedWriter
from trackmerge.backends.writer import step_or_sample_number
from trackmerge.model import keys
from trackmerge.model.manifest import Volume
from trackmerge.model.records import Points, Record, Seat
from trackmerge.model.run_calls import Order
from trackmerge.probes import stat
from trackmerge.probes.nvidia import fields
from trackmerge.publish.router import Router
from trackmerge.publish.thinner import DAY

RANKS, KEYS = 8, 20
PHASES = [keys.phase_key(name) for name in ("data", "forward", "backward", "sync", "optimizer", "step")]
STATS = [
    *map(stat, sorted(fields.DEFAULT)),
    *(stat(f"gpu/memory_{kind}_gib", adds_up=True) for kind in ("allocated", "reserved", "peak")),
    *(stat(f"process/{name}", adds_up=True) for name in ("cpu_percent", "memory_gib")),
]
HOST = [stat(f"host/stat_{index}", adds_up=True) for index in range(7)]
WARM_UP, MEASURED, SECONDS_PER_RECORD = 240, 120, 10
WRITTEN_TO_WANDB = 11  # One record in so many.
# MLflow's own monitor, for 8 GPUs: 8 host values and 5 for each card, every 10 s.
MONITORED, MONITOR_INTERVAL = 8 + 5 * RANKS, 10


def simulate(folder):
    """The job's manifest, the records of each second, and the journal's growth after warm-up."""
    job, dice, seconds = Simulation(folder, RANKS), np.random.default_rng(0), []
    log = job.pipeline.records
    for second in range(WARM_UP + MEASURED):
        position, size = log.end, log.appended_bytes
        for rank in job.ranks:
            rank.log({f"train/k{index}": dice.random() for index in range(KEYS)}, second)
            rank.recorder.record_times({key: dice.random() for key in PHASES}, second, None)
            rank.sample({key: dice.random() for key in STATS + HOST * (rank.number == 0)})
        job.advance(1)
        seconds.append((list(log.records(position)), log.appended_bytes - size))
    return job.manifest, [records for records, _ in seconds], sum(size for _, size in seconds[WARM_UP:])


def records_of(seconds):
    """Yields the second and the record of each `SECONDS_PER_RECORD`, without end. Past warm-up the seconds repeat."""
    for now in itertools.count(0, SECONDS_PER_RECORD):
        index = now if now < WARM_UP else WARM_UP + (now - WARM_UP) % MEASURED
        own = [record.points for each in seconds[index : index + SECONDS_PER_RECORD] for record in each]
        points, shift = Points.joined([each for each in own if len(each.table)]), now - index
        table, sampled = points.table, points.where_key(lambda key: key.sampled)
        table["time"] += shift
        for column in ("slot", "step"):
            table[column] += np.where(sampled, 1000 * shift, shift)
        yield now, Record(EPOCH + now, points=points)


def days(manifest, seconds, count):
    """Each day's rows for MLflow, and the second in which its allowance first left out a value."""
    router, sent, whole_until = (
        Router(manifest, any_sink(Volume.of(manifest.config))),
        [[] for _ in range(count)],
        0,
    )
    for now, record in itertools.takewhile(lambda each: each[0] < count * DAY, records_of(seconds)):
        sent[int(now // DAY)] += router.rows(record)
        whole_until = whole_until if router.state.thinners[1].thinned else now
    return sent, whole_until


def measured_rows(manifest, seconds):
    """What the budget per minute lets through after warm-up."""
    router = Router(manifest, any_sink())
    by_second = [[row for record in records for row in router.rows(record)] for records in seconds]
    return [row for rows in by_second[WARM_UP:] for row in rows]


def added(rows):
    return sum(not series.is_users for row in rows for series in row.values)


def writer_of(database):
    """For a new run that began with the simulation, since a sample's step counts from there."""
    import mlflow

    uri = f"sqlite:///{database}"
    run = mlflow.MlflowClient(uri).create_run("0", start_time=int(EPOCH * 1000))
    return MlflowWriter(address_of(run.info.run_id, uri), 1.0)


def size_in_mlflow(rows, folder):
    writer = writer_of(folder / "sizes.db")
    empty = (folder / "sizes.db").stat().st_size
    writer.write(rows)
    return (folder / "sizes.db").stat().st_size - empty


def wandb_figures(manifest, seconds, folder):
    """Routes a whole day. An even sample of its rows goes to a real offline run, and to its unwrapped twin."""
    steps, written, whole_until = 0, [], 0
    with inside.open_wandb(dir=folder) as run:
        address = WandbHandle(run, manifest.config).address
        address.order = Order(has_calls=False)
        router, writer = Router(manifest, address), OrderedWriter(address, EPOCH, None, run=run)
        router.state.seats = {rank: Seat(0, rank) for rank in range(RANKS)}
        for now, record in itertools.takewhile(lambda each: each[0] < DAY, records_of(seconds)):
            rows = router.rows(record)
            committed = [row.step for row in rows if row.turn and row.turn.commit]
            steps += len(committed)
            thinners = (*router.state.thinners, *router.state.system_thinners)
            whole_until = whole_until if any(each.thinned for each in thinners) else now
            if now // SECONDS_PER_RECORD % WRITTEN_TO_WANDB == 0:
                writer.write(rows)
                written += committed
    with inside.open_wandb(dir=folder) as twin:
        for step in written:
            twin.log({f"train/k{index}": random.random() for index in range(KEYS)}, step=step)
    wrapped, plain = (next(folder.rglob(f"run-{each.id}.wandb")).stat().st_size / 1e9 for each in (run, twin))
    return {
        "wandb_rows_first_day": steps,
        "wandb_full_resolution_minutes": round(whole_until / 60),
        "wandb_added_gb_first_day": round((wrapped - plain) * WRITTEN_TO_WANDB, 2),
        "wandb_users_gb_a_day": round(plain * WRITTEN_TO_WANDB, 2),
    }


def seconds_to_log_model(folder, name, points):
    """`points` are (key, value, time, step). They go straight into the table, since the client would take minutes."""
    import mlflow
    from sklearn.dummy import DummyRegressor

    mlflow.set_tracking_uri(f"sqlite:///{folder}/{name}.db")
    with mlflow.start_run(experiment_id=mlflow.create_experiment(name, str(folder / name))) as run:
        mlflow.log_metrics({key: value for key, value, _, _ in points}, step=1)  # Makes each key known.
        with contextlib.closing(sqlite3.connect(folder / f"{name}.db")) as store, store:
            store.executemany(
                "INSERT INTO metrics (key, value, timestamp, step, run_uuid) VALUES (?, ?, ?, ?, ?)",
                ((key, value, int(when * 1000), step, run.info.run_id) for key, value, when, step in points),
            )
        began = time.process_time()
        model = DummyRegressor().fit([[0]], [0])
        mlflow.sklearn.log_model(model, name="model", pip_requirements=[], serialization_format="pickle")
        return round(time.process_time() - began, 1)


def log_model_times(first_day, folder):
    """CPU seconds, SQLite included. A run has a day of what is added, and none of the user's curves."""
    writer = writer_of(folder / "names.db")
    ours = [
        (writer.name(series), value, row.time, step_or_sample_number(row, EPOCH, 1.0))
        for row in first_day
        for series, value in row.values.items()
        if not series.is_users
    ]
    monitor = [
        (f"system/m{index}", index / (step + 1), EPOCH + step * MONITOR_INTERVAL, step)
        for step in range(int(DAY // MONITOR_INTERVAL))
        for index in range(MONITORED)
    ]
    seconds_to_log_model(folder, "warm_up", [])
    runs = {"empty": [], "ours": ours, "mlflow_monitor": monitor}
    return {f"log_model_seconds_{name}": seconds_to_log_model(folder, name, runs[name]) for name in runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--log-model", action="store_true", help="also time log_model, which takes minutes")
    arguments = parser.parse_args()
    os.environ.update(inside.ENVIRONMENT)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest, seconds, journal = simulate(folder)
        measured = measured_rows(manifest, seconds)
        values = sum(len(row.values) for row in measured)
        in_mlflow = size_in_mlflow(measured, folder)
        (first, second), whole_until = days(manifest, seconds, 2)
        scale = DAY / MEASURED / 1e9
        figures = {
            "mlflow_added_values_first_day": added(first),
            "mlflow_added_values_next_day": added(second),
            "mlflow_added_gb_first_day": round(added(first) * in_mlflow / values / 1e9, 2),
            "mlflow_users_gb_a_day": round(KEYS * DAY * in_mlflow / values / 1e9, 2),
            "mlflow_full_resolution_minutes": round(whole_until / 60),
            "values_millions_a_day": round(values * scale * 1e3, 1),
            "mlflow_sqlite_gb_a_day_unthinned": round(in_mlflow * scale, 2),
            **wandb_figures(manifest, seconds, folder),
            "journal_gb_a_day": round(journal * scale, 2),
            **(log_model_times(first, folder) if arguments.log_model else {}),
        }
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
