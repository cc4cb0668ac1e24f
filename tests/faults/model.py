"""A seeded simulation of ranks, hub, journal and sink, with a fault possible at every I/O call and every message.

The stages and the files are real, and the clock and the network are not. Run the long form with
`python -m tests.faults.model --faults 10000`, and one job again with `--seed N --faults 1`. A repeat is
exact only if it is started in the same way, since an idle rank's frames hold this process's real stack.

One fault is left out, because it is documented to repeat values: a crash of the hub while the sink has rows that
the disk, after failing for over ten seconds, has yet to get.
"""

import argparse
import collections
import contextlib
import csv
import errno
import io
import itertools
import json
import logging
import math
import random
import tempfile
from pathlib import Path
from unittest import mock

import msgspec

from tests.faults.disk import WRITES, Crash, Disk
from tests.faults.model_rank import Trainer
from tests.faults.reference import Ledger, judge_export
from tests.support.simulation import Simulation
from trackmerge.hub.pipeline import Pipeline
from trackmerge.hub.recovery import merge_remainder
from trackmerge.journal.attempt import Attempt
from trackmerge.model import keys
from trackmerge.model.manifest import Address
from trackmerge.model.pages import DeliveryStatus
from trackmerge.publish.delivery import Delivery
from trackmerge.publish.feed import SYNC, Feed
from trackmerge.report.export import Export
from trackmerge.wire import messages

FAILURES = ("lost", "doubled", "wrong", "counted but not lost")
TURN = 0.5
# Each makes a limit small enough for a short job to reach.
TIGHT = {
    "history": {
        "merge.history._RECENT_BYTES": 800,
        "merge.history._RECENT_BYTES_PER_RANK": 0,
        "merge.history._SEGMENT_BYTES": 600,
        "hub.pipeline._LEAST_HISTORY_BYTES": 0,
    },
    "turns": {"merge.inbox._CELLS_PER_TURN": 6, "merge.merger._POINTS_PER_BATCH": 3},
    "inbox": {"hub.pipeline._INBOX_BYTES": 2_000},
    "segments": {"hub.pipeline._FRAME_FILE_SECONDS": 3.0},
    "unstored": {"rank.unstored._MEMORY_BYTES": 2_000},
    "buffer": {},
    "journal": {"journal.overview._HELD_VALUES": 2_000, "journal.overview._BATCH_VALUES": 1_000},
}


class Job(Simulation):
    """One job with its faults. `counts` has those, and in the end the verdict."""

    def __init__(self, folder, dice, tight):
        self.dice, self.tight, self.counts, self.ledger = dice, tight, collections.Counter(), Ledger()
        self.ending = dice.choice(["close", "close", "close in haste", "node dies", "disk dies"])
        self.lossy = bool(tight & {"unstored", "buffer"})
        if self.lossy:  # Only then do all counts reach the journal.
            self.ending = "close"
        # To compare counts, each cell is one finished call, and no rates are derived.
        self.sealed = self.lossy or self.ending == "disk dies"
        self.optional_keys = ["mean/b", "min/c", "max/d", *["sum/e"] * (not self.sealed)]
        room = {"max_buffered_values": 60} if "buffer" in tight else {}
        room |= {"max_journal_size": 40_000} if "journal" in tight and not self.sealed else {}
        settings = {"max_values_per_minute": 10**9, "stall_timeout": 600, **room}
        super().__init__(folder, dice.randint(1, 4), sinks=[Address("object", "Sink")], **settings)
        self.trainers = [Trainer(self, rank) for rank in self.ranks]
        self.progress = Delivery(0, self.attempt, self.manifest, self.pipeline.records, self.clock)
        self.status, self.sunk, self.in_flight = DeliveryStatus(), [], []
        self.rate, self.outage, self.outage_until = dice.choice([0.003, 0.01, 0.03]), WRITES, 0
        self.born, self.reading = 0.0, False
        self.archive = []  # The records that the journal has stored, which it may since have folded.

    def strikes(self, fault, factor=1.0):
        struck = self.dice.random() < self.rate * factor
        self.counts[f"fault: {fault}"] += struck
        return struck

    def fate(self, call, name):
        assert not (self.reading and call in WRITES), f"a reader called {call} on {name}"
        error = OSError(self.dice.choice([errno.ENOSPC, errno.EIO, errno.ESTALE, errno.EACCES]), "injected")
        if self.now < self.outage_until and call in self.outage:
            return error
        if self.strikes("disk outage", 0.1):
            self.outage_until = max(self.outage_until, self.now + self.dice.choice([1, 3, 8, 25]))
            self.outage = self.dice.choice(
                [WRITES, {"pwrite"}, {"open", "pread", "fstat", "listdir", *WRITES}]
            )
        elif self.strikes(f"{call} fails"):
            return self.dice.choice([error, (error, self.dice.random())])
        elif self._may_crash() and self.strikes("crash at an I/O call", 0.15):
            return self.dice.choice([Crash(), (Crash(), self.dice.random())])
        return None

    def post(self, receiver, message):
        if not self.strikes("message lost"):
            for _ in range(1 + self.strikes("message repeated")):
                delay = self.dice.uniform(0, 5) if self.strikes("message late") else 0
                self.in_flight.append((self.now + delay, receiver, message))

    def receive(self, data):
        if self.pipeline:
            frame = messages.decode(data)
            ack = self.pipeline.accept(frame, data, self.now - self.born)
            self.pipeline.commit()
            if ack:
                self.post(self.trainers[frame.origin.rank].hear, ack)

    def play(self):
        for _ in range(self.dice.randint(40, 200)):
            self._turn(closing=False)
        if self.ending == "disk dies":
            self.rate = 0
            self._until(
                lambda: self.pipeline and not self.pipeline.journal.error and self.now > self.outage_until
            )
            self.outage, self.outage_until = {"pwrite"}, math.inf
            for _ in range(self.dice.randint(1, 40)):
                self._turn(closing=False)
            self._until(lambda: all(each.closed for each in self.trainers), closing=True)
        elif self.ending != "node dies":
            self._until(lambda: all(each.gone for each in self.trainers), closing=True)
        if self.ending == "node dies":
            self._until(self._may_crash)
        else:
            self._until(self._close_hub, closing=True)
        missing, self.pipeline, self.outage_until = self.pipeline.missing if self.pipeline else 0, None, 0
        if self.ending != "disk dies":
            self._until(self._sync, turn=False)
        self.rate = self.outage_until = 0
        return self.counts + self._judge(missing)

    def _until(self, condition, closing=False, turn=True):
        for _ in range(5_000):
            with self._hub_may_crash():
                if condition():
                    return
            self._turn(closing) if turn else self.clock.sleep(TURN)
        raise AssertionError("the job does not end")

    def _turn(self, closing):
        self.now += TURN
        for trainer in [each for each in self.trainers if not each.gone]:
            if not closing:
                trainer.train()
            trainer.send(closing)
            if not self.sealed and self.strikes("rank killed", 0.05):
                trainer.killed = self.now
        with self._hub_may_crash():
            while due := [each for each in self.in_flight if each[0] <= self.now]:
                self.in_flight.remove(due[0])
                due[0][1](due[0][2])
            self._run_hub() if self.pipeline else self._start_hub()
        if self.strikes("a reader comes", 0.2):
            self.reading = True
            with contextlib.suppress(OSError, Crash):
                merge_remainder(Attempt(self.attempt.folder))
            self.reading = False

    @contextlib.contextmanager
    def _hub_may_crash(self):
        try:
            yield
        except Crash:
            self.pipeline = None

    def _may_crash(self):
        return not self.pipeline or self.status.position <= self.pipeline.records.stored

    def _start_hub(self):
        rate, self.rate = self.rate, self.rate / 20  # Taking over makes hundreds of calls.
        try:
            with contextlib.suppress(OSError):
                if self.dice.random() < 0.5:
                    pipeline, self.born = Pipeline(self.attempt, self.manifest, self.clock, 0.0), self.now
                    self.progress = Delivery(0, self.attempt, self.manifest, pipeline.records, self.clock)
                    self.pipeline = pipeline
                    # Rank 0's forwarder asks until it is answered, so it is heard long before another restart.
                    self.progress.feed(msgspec.structs.replace(self.status))
        finally:
            self.rate = rate

    def _run_hub(self):
        for trainer in self.trainers:
            state = self.pipeline.roster.ranks[trainer.rank.number].status.state
            if trainer.killed is not None and self.now > trainer.killed + 6 and state in ("awaited", "live"):
                self.pipeline.lose(trainer.rank.number)
        drain = "history" not in self.tight and not self.sealed and self.strikes("a signal drains", 0.3)
        # The clock is read before merging and after each batch, so this ends the turn after one.
        readings = itertools.chain([0], itertools.repeat(2 if self.dice.random() < 0.3 else 0))
        with mock.patch.object(self.clock, "monotonic", readings.__next__):
            self.pipeline.tick(self.now - self.born, everything=drain, until=1)
        if self.dice.random() < 0.25:
            self.pipeline.save_status()
        if self.dice.random() < 0.2:
            self._fold()
        if self.dice.random() < 0.5:
            self._fetch()
        if self._may_crash() and self.strikes("crash between turns", 0.5):
            raise Crash

    def _fold(self):
        with self._without_faults():
            stored = self.attempt.stored_records(self.archive[-1].end if self.archive else 0)
            self.archive += [record for record in stored if record.end <= self.pipeline.records.stored]
        self.pipeline.note_readers([self.progress.owed_from])
        self.pipeline.upkeep.run()

    @contextlib.contextmanager
    def _without_faults(self):
        before, self.rate, self.outage_until = (self.rate, self.outage_until), 0, 0
        yield
        self.rate, self.outage_until = before

    def _fetch(self):
        page = self.progress.feed(msgspec.structs.replace(self.status))
        if not self.strikes("page lost") and page.end != self.status.position:
            self.sunk += page.rows
            self.status.position = page.end

    def _close_hub(self):
        if not self.pipeline:
            return False
        if self.ending != "close in haste":
            self.pipeline.tick(self.now - self.born, everything=True)
        if self.pipeline.journal.error and self.ending != "disk dies":
            return False
        self.pipeline.end()
        while self.ending == "disk dies" and not self.progress.delivered:
            self._fetch()
        self.pipeline.close("finished")
        return True

    def _sync(self):
        """As `trackmerge sync` does, into a store that knows a repeat. It may be killed, and is then run again."""
        attempt, rate, self.rate = Attempt(self.attempt.folder), self.rate, self.rate / 20
        try:
            merge_remainder(attempt)
            feed = Feed(attempt.records, attempt, self.manifest, 0, self.manifest.sinks[0], SYNC)
            position = attempt.sent(0)
            while (page := feed.page(position)).end != position:
                known = {(series, row.step, row.time) for row in self.sunk for series in row.values}
                for row in page.rows:
                    new = {
                        series: v
                        for series, v in row.values.items()
                        if (series, row.step, row.time) not in known
                    }
                    self.sunk.append(msgspec.structs.replace(row, values=new))
                if not attempt.save_sent(0, position := page.end):
                    return False
            return not feed.error
        except OSError:
            return False
        finally:
            self.rate = rate

    def _judge(self, missing):
        merge_remainder(attempt := Attempt(self.attempt.folder))
        dying = self.ending == "node dies"
        promised = [
            each.promised if dying or each.killed is not None else each.calls for each in self.trainers
        ]
        records = [*self.archive, *attempt.records(self.archive[-1].end if self.archive else 0)]
        counts = self.ledger.judge_journal(records, promised) + judge_export(exported(attempt), records)
        if self.ending == "disk dies":
            counts, counted = counts + self.ledger.judge_sink_alone(self.sunk), missing
        else:
            counts += self.ledger.judge_sink(self.sunk, records)
            counted = int(
                max(keys.named(row).values.get(keys.DROPPED_VALUES, 0) for row in self.sunk)
                if self.sunk
                else 0
            )
        absent = counts.pop("absent", 0)
        counts["lost"] += max(absent - counted, 0)
        counts["counted but not lost"] += max(counted - absent, 0)
        counts["lost and counted"] += min(absent, counted)
        counts["lost"] += 0 if self.sealed else min(absent, counted)  # Nothing there excuses a loss.
        return counts


def exported(attempt):
    export, file = Export([attempt], lambda name: True, frozenset()), io.StringIO()
    collections.deque(itertools.chain(export.survey(), export.write(file)), maxlen=0)
    return list(csv.DictReader(file.getvalue().splitlines()))


def play(seed):
    dice = random.Random(seed)
    tight = {name for name in TIGHT if dice.random() < (0.12 if name in ("unstored", "buffer") else 0.4)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for name in tight:
            for limit, value in TIGHT[name].items():
                stack.enter_context(mock.patch(f"trackmerge.{limit}", value))
        disk = stack.enter_context(mock.patch("trackmerge.journal.files.os", Disk()))
        job = Job(Path(folder), dice, tight)
        disk.fate = job.fate
        return job.play()


def storm(faults, seed):
    """Plays jobs with one seed after another. Returns the counts, and the seeds of the jobs that failed."""
    counts, failed = collections.Counter(), []
    while counts["faults"] < faults:
        try:
            found = play(seed)
        except Exception as error:
            raise AssertionError(f"the job with seed {seed} raised") from error
        failed += [seed] * any(found[name] for name in FAILURES)
        counts.update(found, jobs=1, faults=sum(n for name, n in found.items() if name.startswith("fault: ")))
        seed += 1
    return counts, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable()
    counts, failed = storm(arguments.faults, arguments.seed)
    print(
        json.dumps(
            {**dict.fromkeys(FAILURES, 0), **dict(sorted(counts.items())), "failed seeds": failed}, indent=2
        )
    )
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
