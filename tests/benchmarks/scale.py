"""Drives the real hub process over real sockets, with simulated ranks.

Each rank logs 20 keys at each step, and 12 stats a second. Every eighth rank lacks one of the keys and
has another instead. The ranks use the real encoder, and send each frame until it is acknowledged.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import zmq

from tests.support.simulation import any_sink
from trackmerge.journal.attempt import Attempt
from trackmerge.model import keys
from trackmerge.model.config import Config
from trackmerge.model.frames import Cells, Frame, Heartbeat, Origin, frame_interval
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import CELL, Key, Scope
from trackmerge.probes import stat
from trackmerge.publish.router import Router
from trackmerge.wire import messages, sockets
from trackmerge.wire.launch import HubProcess

KEYS, STATS = 20, 12
BLOCK = 64  # Ranks whose cells are calculated at once.
RANKS_PER_PROCESS = 4_096  # Each takes two descriptors.
OURS = [Key("rate/steps_per_second", Scope.DERIVED), *(stat(f"gpu/stat_{index}") for index in range(STATS))]


def key_numbers(rank):
    return np.array([*range(KEYS - 1), KEYS if rank % 8 == 7 else KEYS - 1])


def value(rank, step, key):
    return np.sin(rank * 0.37 + step * 0.11 + key * 1.3) + key


class Plan(NamedTuple):
    ranks: int
    rate: float  # Steps a second.
    total: int
    began: float = 0.0  # With 0 the ranks only connect.


@functools.lru_cache(16)
def cells_of(plan, block, first, last):
    """For each rank of a block: the cells that it has finished between these steps, and those that are open."""
    ranks = np.arange(block * BLOCK, min((block + 1) * BLOCK, plan.ranks))[:, None, None]
    steps = np.arange(first, last + 1)[:, None]
    cells = np.zeros((len(ranks), len(steps), KEYS + 1), CELL)
    cells["key"], cells["weight"], cells["slot"], cells["step"] = np.arange(KEYS + 1), 1, steps, steps
    cells["time"], cells["value"] = plan.began + steps / plan.rate, plan.rate
    cells["value"][:, :, :KEYS] = value(ranks, steps, np.array([[key_numbers(r)] for r in ranks.flat]))
    seconds = np.arange(int(first / plan.rate), int(last / plan.rate))[:, None]
    samples = np.zeros((len(ranks), len(seconds), STATS), CELL)
    samples["key"], samples["weight"] = KEYS + 1 + np.arange(STATS), 1
    samples["slot"], samples["time"] = (int(plan.began) + seconds) * 1000, plan.began + seconds
    samples["value"] = value(ranks, seconds, np.arange(STATS))
    finished = np.concatenate(
        [cells[:, :-1].reshape(len(ranks), -1), samples.reshape(len(ranks), -1)], axis=1
    )
    return list(zip(packed(finished), packed(cells[:, -1, :KEYS]), strict=True))


def packed(cells):
    """Each rank's row. They differ only in their values."""
    first = Cells.pack(cells[0])
    return [Cells(first.calls, first.keys, values.tobytes()) for values in cells["value"]]


class Rank:
    def __init__(self, number, endpoint):
        self.socket = sockets.connect(endpoint)
        self.origin = Origin(number, number, f"node{number // 8}", number // 8)
        self.keys = messages.encode([*(Key(f"train/k{key}") for key in key_numbers(number)), *OURS])
        self.sequence = self.step = 0
        self.waiting, self.closed = None, False

    def compose(self, plan, step):
        block, index = divmod(self.origin.rank, BLOCK)
        finished, still_open = cells_of(plan, block, self.step, step)[index]
        self.sequence, self.step, self.closed = self.sequence + 1, step, step == plan.total
        still_open = Cells() if self.closed or not plan.began else still_open
        heartbeat = Heartbeat(step, 0.05)
        self.waiting = messages.encode(
            Frame(self.origin, self.sequence, self.keys, finished, still_open, heartbeat, closed=self.closed)
        )

    def acknowledged(self):
        with contextlib.suppress(zmq.Again):
            while self.waiting:
                if messages.decode_reply(self.socket.recv(zmq.NOBLOCK)).sequence == self.sequence:
                    self.waiting = None
        return not self.waiting


def visit(ranks, plan):
    """One round, spread evenly over the interval between frames."""
    interval, start = frame_interval(plan.ranks), time.time()
    for index, rank in enumerate(ranks):
        if index % 8 == 0:
            time.sleep(max(start + interval * index / len(ranks) - time.time(), 0))
        if index % BLOCK == 0:
            step = min(int((time.time() - plan.began) * plan.rate), plan.total) if plan.began else 0
        if rank.acknowledged() and not rank.closed:
            rank.compose(plan, step)
        if rank.waiting:
            sockets.send(rank.socket, rank.waiting)
    time.sleep(max(start + interval - time.time(), 0))


def simulate(numbers, endpoint, plan, connected, began):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    ranks = [Rank(number, endpoint) for number in numbers]
    while not began.value:
        visit(ranks, plan)
        if all(rank.sequence > 1 for rank in ranks):
            connected.set()
    while not all(rank.closed and rank.acknowledged() for rank in ranks):
        visit(ranks, plan._replace(began=began.value))


@contextlib.contextmanager
def driven_hub(folder, plan):
    """Yields the hub's process and a test of whether the ranks are done, once all have connected."""
    spawn, hub = multiprocessing.get_context("spawn"), HubProcess(Config(hub_host="127.0.0.1"), plan.ranks)
    hub.start(str(folder), Manifest(plan.ranks, time.time(), Config(), []))
    with contextlib.ExitStack() as stack:
        stack.callback(hub.stop, 0)
        began, simulators = spawn.Value("d", 0.0), {}
        for first in range(0, plan.ranks, RANKS_PER_PROCESS):
            numbers, connected = range(plan.ranks)[first:][:RANKS_PER_PROCESS], spawn.Event()
            simulator = spawn.Process(target=simulate, args=(numbers, hub.endpoint, plan, connected, began))
            simulator.start()
            stack.callback(simulator.kill)
            simulators[simulator] = connected
        if not all(connected.wait(300) for connected in simulators.values()):
            raise TimeoutError("not all ranks have connected")
        began.value = time.time()
        yield psutil.Process(hub.pid), lambda: not any(simulator.is_alive() for simulator in simulators)
        line = stack.enter_context(contextlib.closing(sockets.HubClient(hub.endpoint)))
        drain = messages.Drain(time.monotonic() + 60, time.monotonic() + 120, "finished")
        while not (hub.ended() or getattr(line.ask(drain, 1), "done", False)):
            time.sleep(0.05)
        hub.stop(30)


def check(attempt, ranks, rate, total):
    """Holds the journal to a calculation that shares no code with the hub."""
    holders = {key: np.array([r for r in range(ranks) if key in key_numbers(r)]) for key in range(KEYS + 1)}
    merged, counts, sent = {}, {}, 0
    router = Router(attempt.manifest(), any_sink())
    for record in attempt.records():
        for row in map(keys.named, router.rows(record)):
            curves = {name: got for name, got in row.values.items() if name.startswith(("train/", "rate/"))}
            merged.update({(name, row.step): got for name, got in curves.items()})
            sent += len(row.values) - len(curves)
        for key, slot, count in record.points.table[["key", "slot", "count"]].tolist():
            counts[record.points.keys[key].name, slot] = count
    wrong = 0
    for key, members in holders.items():
        for step in range(total if len(members) else 0):
            wrong += (
                not abs(merged.get((f"train/k{key}", step), np.inf) - value(members, step, key).mean()) < 1e-9
            )
    logged = ranks * (total * (KEYS + 1) + int(total / rate) * STATS)
    return {
        "values_lost": logged - sum(counts.values()),
        "points_wrong": int(wrong),
        "detail_values_sent": sent,
    }


def measure(ranks, seconds, rate=10):
    plan = Plan(ranks, rate, round(seconds * rate))
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "run", "1")).mkdir(parents=True)
        with driven_hub(folder, plan) as (hub, done):
            memory, used, began = [], sum(hub.cpu_times()[:4]), time.time()
            while not done():
                time.sleep(0.1)
                memory.append(hub.memory_info().rss / 1e6)
            elapsed = time.time() - began
            # The last frames and their answers take up to three rounds more, which must not dilute the share.
            percent = (sum(hub.cpu_times()[:4]) - used) / seconds * 100
        return {
            "ranks": ranks,
            "seconds": seconds,
            "steps_per_second": rate,
            "hub_core_percent": round(percent, 1),
            "hub_rss_mb": round(max(memory)),
            "hub_rss_mb_by_tenth": [
                round(max(part)) for part in np.array_split(memory, min(10, len(memory)))
            ],
            "seconds_behind": round(elapsed - seconds, 1),
            "journal_mb": round(sum(path.stat().st_size for path in folder.iterdir()) / 1e6, 2),
            "detail_values_allowed": round(Config().max_values_per_minute * (1 + elapsed / 60)),
            **check(Attempt(folder), ranks, rate, plan.total),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--steps-per-second", type=float, default=10)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    figures = measure(arguments.ranks, arguments.seconds, arguments.steps_per_second)
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
