"""Writes journals of any size without running a job, through the hub's own arithmetic."""

import numpy as np

from trackmerge.journal.attempt import Attempt, Status
from trackmerge.journal.recordlog import RecordLog
from trackmerge.journal.upkeep import Upkeep
from trackmerge.merge.reduce import summarise
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.manifest import Manifest
from trackmerge.model.rank_status import RankStatus
from trackmerge.model.records import POINT, SHARE, Key, Points, Record, Scope
from trackmerge.probes import stat

STARTED = 1_800_000_000.0


def points(key, values, steps, members=None, *, visit=0, revision=0, later=0):
    """`values` is steps by members. A step lasts a second, and a visit a thousand. All is `later` by so many."""
    values = np.asarray(values, float).reshape(len(steps), -1)
    table, shares = np.zeros(len(steps), POINT), np.ones(values.size, SHARE)
    table["time"] = STARTED + np.asarray(steps) + 1000 * visit + later
    table["slot"] = table["step"] = table["time"] * 1000 if key.sampled else steps
    table["count"], table["visit"], table["revision"] = values.shape[1], visit, revision
    shares["member"] = np.tile(np.arange(values.shape[1]) if members is None else members, len(steps))
    shares["value"] = values.ravel()
    summarise(table, shares, np.full(len(steps), key.op))
    return Points([key], table, shares, np.zeros(len(shares), np.uint8))


class Journal:
    def __init__(self, run, ranks, *, attempt=1, sinks=(), host="node{}", **settings):
        self.run = run
        self.attempt = Attempt(run / str(attempt))
        self.attempt.folder.mkdir(parents=True)
        self.manifest = Manifest(ranks, STARTED, Config(**settings), list(sinks))
        self.attempt.save_manifest(self.manifest)
        self.ranks = [
            RankStatus(rank, "closed", rank // 8, host.format(rank // 8), f"GPU {rank % 8}", 0, seen=STARTED)
            for rank in range(ranks)
        ]
        self.records = RecordLog(self.attempt.folder, self.manifest.config.max_journal_size, 0, 0, 0, None)
        self.upkeep = Upkeep(self.attempt, self.manifest.config, self.records)

    def log(self, key, values, steps=None, members=None, **more):
        key = Key(key) if isinstance(key, str) else key
        merged = points(key, values, range(len(values)) if steps is None else steps, members, **more)
        names = [key.name] if key.scope == Scope.USER and keys.could_be_ours(key.name) else []
        return self.append(Record(STARTED, points=merged, names=names))

    def find(self, finding):
        return self.append(Record(STARTED, findings=[finding]))

    def append(self, record):
        self.records.append(record)
        self.records.flush()
        self.records.read_up_to = self.records.end
        return self

    def close(self, *, upkeep=False):
        """With `upkeep` it leaves an overview, as a hub does."""
        if upkeep:
            self.upkeep.run(last=True)
        self.records.close()
        self.attempt.save_status(Status(STARTED, ranks=self.ranks, outcome="finished"))
        return self.run


def training(run, ranks, steps, *, stats=4, odd=1, **options):
    """Rank `odd` is slow and hot throughout, and its loss spikes once, two thirds of the way in."""
    journal, random = Journal(run, ranks, **options), np.random.default_rng(0)
    is_odd, chunk = np.arange(ranks) == odd, max(100_000 // ranks, 1)
    sampled = ["gpu/temperature_celsius", "gpu/utilization_percent", "gpu/power_watts", "process/cpu_percent"]
    sampled += [f"gpu/stat_{number}" for number in range(stats - len(sampled))]
    for start in range(0, steps, chunk):
        at = np.arange(start, min(start + chunk, steps))
        noise = lambda size: random.normal(0, size, (len(at), ranks))  # noqa: B023, E731
        loss = 0.5 + 2 * np.exp(-4 * at / steps)[:, None] + noise(0.04)
        journal.log("train/loss", loss + 6 * np.outer(at == 2 * steps // 3, is_odd), at)
        journal.log("train/accuracy", 0.9 - 0.3 * loss + noise(0.01), at)
        journal.log(keys.phase_key("forward"), 100 + 60 * is_odd + noise(3), at)
        journal.log(Key("rate/steps_per_second", Scope.DERIVED), 4 + noise(0.02), at)
        for name in sampled:
            values = 65 + 18 * is_odd * name.endswith("celsius") + noise(1.5)
            journal.log(stat(name), values, at)
    return journal
