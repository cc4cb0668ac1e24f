"""A rank in the simulation of `model.py`."""

from tests.faults.reference import Call
from trackmerge.rank.calls import Signal
from trackmerge.rank.unstored import UnstoredFrames
from trackmerge.wire import messages


class Trainer:
    """One rank's loop, and its sender."""

    def __init__(self, job, rank):
        self.job, self.rank, self.dice = job, rank, job.dice
        self.unstored = UnstoredFrames()
        self.step = self.calls = self.promised = self.rare_step = 0
        self.resting_until = self.dice.choice([0, 0, 20])
        self.killed, self.closed, self._carried = None, False, {}
        self.keys = ["mean/a", "mean/epochs", *self.dice.sample(job.optional_keys, 2)]
        rank.recorder.signal(Signal.RATE_FROM_TIMERS)

    @property
    def gone(self):
        return self.killed is not None or (self.closed and not self.unstored)

    def train(self):
        if self.job.now < self.resting_until:
            return
        if self.job.strikes("rank lags", 0.1):
            self.resting_until = self.job.now + self.dice.uniform(1, 25)
        for key in self.keys:
            self._log(key, *(reversed(divmod(self.step, 7)) if "epochs" in key else (self.step, 0)))
        if self.job.sealed:
            self.rank.recorder.flush()
        elif "history" not in self.job.tight and self.dice.random() < 0.06:
            # Its cell is finished, then reopened.
            self._log("mean/rare", self.rare_step, 0)
            self.rare_step += self.dice.random() < 0.3
        self.step += self.job.sealed or self.dice.random() < 0.6

    def send(self, closing):
        if self.closed:
            self.unstored.ask_again()
        elif not self.unstored.due():
            self.unstored.add(frame := self.rank.frames.compose(closing=closing))
            self._carried[frame.sequence] = self.promised if frame.backlog else self.calls
        else:
            self.rank.frames.gather()
        if frame := self.unstored.due():
            self.job.post(self.job.receive, messages.encode(frame))

    def hear(self, ack):
        frame = self.unstored.due()
        if self.killed is not None or frame is None or ack.sequence != frame.sequence:
            return
        self.unstored.answer(ack)
        if not ack.lacking:
            self.promised = max(self.promised, self._carried.get(ack.sequence - ack.unstored, 0))
        if following := self.unstored.due():
            self.job.post(self.job.receive, messages.encode(following))
        else:
            self.rank.frames.acknowledge(
                messages.Ack(frame.sequence, self.job.clock.wall()), self.job.clock.wall()
            )
            self.closed = frame.closed

    def _log(self, key, step, visit):
        value, weight, reduce = self.dice.random(), self.dice.randint(1, 9), key.partition("/")[0]
        self.rank.log({key: value}, step, weight, reduce)
        self.job.ledger.calls[key, step, visit, self.rank.number].append(Call(value, weight, self.calls))
        self.calls += 1
