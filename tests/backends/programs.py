"""Random programs for a W&B run, and a player that runs one with or without `wrap`.

A program has one or two lives, and the second resumes, forks or rewinds the run of the first. A life is a list of
operations. Numbers go through one `door`, which is `Tracker.log` or a framework's logger. Without `wrap`,
`Tracker.log(values, step)` stands for `run.log(values, step=step)`.

The programs stay clear of the differences that docs/wandb.md lists, and of overlapping globs, among which W&B
itself chooses at random.
"""

import os
import random

import trackmerge
from tests.support import inside

DOORS = ("tracker", "tracker", "accelerate", "lightning")
MERGED, OWN, SHARED = (
    ["loss", "val/acc", "val/f1"],
    ["note", "bins", "list", "aux/a", "aux/b", "nested"],
    ["both"],
)
NAMES = [*MERGED, "aux/a", "both", "nested.x"]


class Author:
    """Keeps W&B's counter as it writes, so that steps make sense."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.door = self.dice.choice(DOORS)
        self.globs = [] if self.door == "lightning" else self.dice.choice([["*"], ["val/*", "aux/*"]])
        self.counter, self.epoch, self.has_row, self.uncommitted = 0, 0, False, False
        self.merged_in_row, self.has_logged = set(), False

    def program(self):
        dice = self.dice
        lives = [self.life(None, wrapped=dice.random() < 0.9)]
        rows = self.counter + self.has_row
        if rows and (how := dice.choice([None, None, None, "resume", "fork_from", "resume_from"])):
            last = rows - 1 if how == "resume" else dice.randrange(rows)
            self.counter, self.has_row, self.uncommitted, self.merged_in_row = last + 1, False, False, set()
            self.has_logged = False
            lives.append(self.life([how, last], wrapped=dice.random() < 0.7))
        lives[0]["wrapped"] |= not lives[-1]["wrapped"]
        return {"door": self.door, "lives": lives}

    def life(self, start, wrapped):
        dice = self.dice
        before = [dice.choice([self.define] * 3 + [self.own])() for _ in range(dice.choice([0, 0, 1, 3]))]
        kinds = [self.own] * 5 + [self.merged] * 6 + [self.define] * 2 + [self.summary, self.other]
        after = [*filter(None, (dice.choice(kinds)() for _ in range(dice.randint(5, 30))))]
        if dice.random() < 0.2:
            after.insert(dice.randrange(len(after) + 1), ["await hub"])
        ending = dice.choice(["close", "finish"])
        late = [self.own() for _ in range(dice.randint(0, 2))] if ending == "close" else []
        return {
            "start": start,
            "wrapped": wrapped,
            "before": before,
            "after": after,
            "ending": ending,
            "late": late,
        }

    def values(self, names):
        chosen = {name: self.dice.randint(1, 99) / 4 for name in names}
        if "epoch" not in self.merged_in_row and self.dice.random() < 0.3:
            self.epoch += 1
            chosen["epoch"] = self.epoch
        self.has_row = self.has_logged = True
        return chosen

    def move(self, step):
        if step is not None and step > self.counter:
            self.counter, self.has_row, self.merged_in_row, self.uncommitted = step, False, set(), False

    def commit(self):
        self.move(self.counter + 1)

    def some(self, names):
        return self.dice.sample(names, self.dice.randint(1, min(len(names), 3)))

    def own(self):
        dice = self.dice
        steps = [None, None, self.counter, self.counter + dice.randint(1, 3), *["run.step"] * self.has_logged]
        self.move(None if (step := dice.choice(steps)) == "run.step" else step)
        commit = dice.choice([None, None, True, False])
        values = self.values(self.some([*OWN, *SHARED]))
        self.uncommitted |= commit is False and step is None
        if commit or (commit is None and step is None):
            self.commit()
        return ["log", dice.choice(["run", "module", "earlier"]), values, step, commit]

    def merged(self):
        dice = self.dice
        stepless = dice.random() < (0.4 if self.door != "tracker" else 0.15)
        step = None if stepless else self.counter + dice.randint(0, 2)
        if self.door == "tracker" and self.uncommitted and not stepless:
            step = (
                self.counter
            )  # A later step would take the uncommitted values along, which has its own test.
        if self.door != "lightning":
            self.move(step)
        # A key of `Tracker.log` that gives no step counts its own, and could meet one that it was given.
        choices = ["counted/a", "counted/b"] if stepless and self.door == "tracker" else [*MERGED, *SHARED]
        if not (names := [name for name in choices if name not in self.merged_in_row]):
            return None
        values = self.values(self.some(names))
        if self.door == "tracker":
            values = {name: values[name] for name in values if not (stepless and name == "epoch")}
            self.merged_in_row.update(values)
        if stepless or self.door == "lightning":
            self.commit()
        return ["merge", values, step]

    def define(self):
        dice = self.dice
        options = {
            "step_metric": dice.choice([None, "epoch"]),
            "summary": dice.choice([None, None, "min", "max", "min,max", "mean", "none"]),
            "hidden": dice.choice([None, None, True]),
            "overwrite": dice.choice([None, None, True]),
        }
        return ["define", dice.choice([*NAMES, *self.globs * 3]), options]

    def summary(self):
        name = self.dice.choice(["best", "loss", "both", "aux/a"])
        return ["summary", name, self.dice.choice([None, 1000, 2000])]

    def other(self):
        kind = self.dice.choice(["read best", "watch", *["read step"] * self.has_logged])
        self.uncommitted |= kind == "watch"
        self.has_row |= kind == "watch"
        return [kind]


class Player:
    """Plays one life. `server` is given if the program has two, since only a server can resume a run."""

    def __init__(self, door, life, folder, server):
        import wandb

        os.makedirs(folder)
        self.door, self.life, self.folder = door, life, os.path.abspath(folder)
        self.wandb, self.readings, self.model, self.tracker = wandb, [], None, None
        self.options = {}
        if server:
            settings = wandb.Settings(mode="online", base_url=server.url, api_key="0" * 40)
            how, last = life["start"] or ("resume", 0)
            start = {"resume": "allow"} if how == "resume" else {how: f"first?_step={last}"}
            self.options = {"settings": settings, "id": "fork" if how == "fork_from" else "first", **start}

    def play(self, *, wrapped):
        """Returns what the program saw: each step and summary value that it read."""
        self.open()
        self.earlier_log = self.run.log
        self.perform(self.life["before"])
        if wrapped:
            self.wrap(
                sample_interval=0.05, flush_interval=0.05, close_timeout=120, dir=f"{self.folder}/../journal"
            )
        self.perform(self.life["after"])
        if wrapped and self.life["ending"] == "close":
            self.tracker.close()
        self.perform(self.life["late"])
        self.run.finish()
        return self.readings

    def open(self):
        if self.door == "lightning":
            from lightning.pytorch.loggers import WandbLogger

            options = {"resume": None, **self.options}
            self.logger = WandbLogger(save_dir=self.folder, project="tests", **options)
            self.run = self.logger.experiment
        elif self.door == "accelerate":
            from accelerate import Accelerator

            self.accelerator = Accelerator(cpu=True, log_with="wandb")
            self.accelerator.init_trackers(
                "tests", init_kwargs={"wandb": {"dir": self.folder, **self.options}}
            )
            self.run = self.accelerator.get_tracker("wandb", unwrap=True)
        else:
            self.run = inside.open_wandb(dir=self.folder, **self.options)

    def wrap(self, **settings):
        if self.door == "lightning":
            self.logger = trackmerge.wrap(self.logger, **settings)
            self.tracker = self.logger.tracker
        else:
            self.tracker = trackmerge.wrap(getattr(self, "accelerator", self.run), **settings)
        self.tracker.log({})  # A process with no rank binds at its first log.

    def perform(self, operations):
        for kind, *arguments in operations:
            getattr(self, kind.replace(" ", "_"))(*arguments)

    def log(self, through, values, step, commit):
        dress = {
            "note": lambda value: f"text {value}",
            "bins": lambda value: self.wandb.Histogram([value, 0], num_bins=2),
            "list": lambda value: [value, 1],
            "nested": lambda value: {"x": value} if value % 1 else {"y": value},
        }
        values = {name: dress.get(name, lambda value: value)(value) for name, value in values.items()}
        call = {"run": self.run.log, "module": self.wandb.log, "earlier": self.earlier_log}[through]
        call(values, step=self.run.step if step == "run.step" else step, commit=commit)

    def merge(self, values, step):
        if self.door == "lightning":
            self.logger.log_metrics(values, step)
        elif self.door == "accelerate":
            self.accelerator.log(values, step=step)
        else:
            (self.tracker or self.run).log(values, step=step)

    def define(self, name, options):
        self.wandb.define_metric(name, **options)

    def summary(self, name, value):
        if value is None:
            del self.run.summary[name]
        else:
            self.run.summary[name] = value

    def read_step(self):
        self.readings.append(self.run.step)

    def read_best(self):
        self.readings.append(self.run.summary.get("best"))

    def watch(self):
        import torch

        if self.model is None:
            self.model = torch.nn.Linear(1, 1, bias=False)
            self.run.watch(self.model, log_freq=1, idx=0)
        self.model(torch.ones(1)).sum().backward()

    def await_hub(self):
        """Until the hub has written what was logged so far, as it does on a signal."""
        if self.tracker:
            self.tracker._interrupt()
