"""Times real ranks without a hub. Each rank saves its frames, and the test gives them to the simulation.

A hub takes seconds to start and to close, which a job with a dozen cases would otherwise pay a dozen times.
"""

import contextlib
import os
import pickle
import time
from collections import deque
from pathlib import Path

from trackmerge.model.config import Config
from trackmerge.model.frames import Origin
from trackmerge.rank.context import RankContext
from trackmerge.rank.framing import FrameMaker
from trackmerge.timing.timers import Timers
from trackmerge.wire import messages


class Recording:
    """Has the methods of a tracker that timing needs."""

    def __init__(self, context):
        self.timers = Timers(context)
        self.timed, self._context = self.timers.timed, context

    def instrument(self, model, optimizer=None):
        self.timers.instrument(model, optimizer)

    def describe(self, stage):
        self._context.facts.describe(stage, None, None)

    def log(self, metrics, step):
        self._context.recorder.record(metrics, step, 1.0, "mean")


@contextlib.contextmanager
def recording(case, **settings):
    """In a rank, in place of `trackmerge.wrap`."""
    rank, context = int(os.environ["RANK"]), RankContext(Config(**settings))
    frames, surveys = FrameMaker(context, Origin(rank, 1, "host", 0)), deque()
    frames.acknowledge(messages.Ack(0, now := time.time()), now)  # All ranks share this machine's clock.
    waiting, context.reports.survey = context.reports.survey, surveys
    tracker = Recording(context)
    tracker.timers.start(int(os.environ["WORLD_SIZE"]))
    yield tracker
    tracker.timers.stop()
    context.reports.survey, sent = waiting, []
    for survey in surveys:
        waiting.append(survey)
        sent.append(frames.compose())
    sent.append(frames.compose(closing=True))
    Path(f"{case}-{rank}.frames").write_bytes(pickle.dumps((settings, list(map(messages.encode, sent)))))


def merged(job, case):
    """In the test: the run that a sink would see. Its journal is in the job's folder, under the case's name."""
    from tests.support.simulation import Simulation

    saved = [pickle.loads(path.read_bytes()) for path in sorted(job.folder.glob(f"{case}-*.frames"))]
    simulation = Simulation(job.folder / case, len(saved), **saved[0][0])
    simulation.ranks = []
    for turn in range(max(len(frames) for _, frames in saved)):
        for _, frames in saved:
            if turn < len(frames):
                simulation.receive(frames[turn])
        simulation.advance()
    return simulation.close()
