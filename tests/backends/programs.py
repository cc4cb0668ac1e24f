"""Random programs for a W&B run, and a player that runs one with or without `wrap`.

A program is a list of operations. Numbers go through one `door`, which is `Tracker.log` or a framework's logger.
Without `wrap`, `Tracker.log(values, step)` stands for `run.log(values, step=step)`.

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
        self.counter, self.epoch, self.in_row, self.uncommitted = 0, 0, set(), False
        self.redefined, self.logged = set(), set()
        # A key of the user's own calls may get its axis after its first points. Then no two calls share a row.
        self.late_axes = self.dice.random() < 0.5

    def program(self):
        dice = self.dice
        before = [self.define() for _ in range(dice.choice([0, 0, 1, 3]))]
        kinds = [self.own] * 5 + [self.merged] * 6 + [self.define] * 2 + [self.summary, self.other]
        after = []
        for _ in range(dice.randint(5, 30)):
            after += filter(None, [dice.choice(kinds)()])
            if self.late_axes and self.in_row:
                after.append(["log", "run", {}, None, None])
                self.commit()
        if dice.random() < 0.4:
            after.insert(dice.randrange(len(after) + 1), ["await rows"])
        if last := sorted(self.redefined & {*MERGED, *SHARED}):
            after += [["log", "run", {}, None, None], ["log", "run", dict.fromkeys(last, 1.5), None, None]]
            self.move(self.counter + 2)
        ending = dice.choice(["close", "finish"])
        if self.in_row:
            self.in_row.add("close")  # Its merged values are written, so no later axis can reach them.
        late = [self.own() for _ in range(dice.randint(0, 2))] if ending == "close" else []
        return {"door": self.door, "before": before, "after": after, "ending": ending, "late": late}

    def values(self, names):
        chosen = {name: self.dice.randint(1, 99) / 4 for name in names}
        if "epoch" not in self.in_row and self.dice.random() < 0.3 and "close" not in self.in_row:
            self.epoch += 1
            chosen["epoch"] = self.epoch
        self.in_row.update(chosen)
        self.logged.update(name.replace("nested", "nested.x") for name in chosen)
        self.redefined -= chosen.keys()
        return chosen

    def move(self, step):
        if step is not None and step > self.counter:
            self.counter, self.in_row, self.uncommitted = step, set(), False

    def commit(self):
        self.move(self.counter + 1)

    def some(self, names):
        return self.dice.sample(names, self.dice.randint(1, min(len(names), 3)))

    def own(self):
        dice = self.dice
        step = dice.choice([None, None, "run.step", self.counter, self.counter + dice.randint(1, 3)])
        self.move(None if step == "run.step" else step)
        commit = dice.choice([None, None, True, False])
        values = self.values(self.some([*OWN, *(name for name in SHARED if name not in self.in_row)]))
        self.uncommitted |= commit is False and step is None
        if commit or (commit is None and step is None):
            self.commit()
        return ["log", dice.choice(["run", "module", "earlier"]), values, step, commit]

    def merged(self):
        dice = self.dice
        stepless = self.door != "tracker" and dice.random() < 0.4
        step = None if stepless else self.counter + dice.randint(0, 2)
        if self.door == "tracker" and self.uncommitted:
            # A later step would take the uncommitted values along, which has its own test.
            step = self.counter
        if self.door != "lightning":
            self.move(step)
        if not (names := [name for name in (*MERGED, *SHARED) if name not in self.in_row]):
            return None
        values = self.values(self.some(names))
        if self.door == "tracker" and self.uncommitted:
            self.commit()
            return ["merge and commit", values, step]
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
        name = dice.choice([*NAMES, *self.globs * 3])
        if earlier := {key for key in self.logged if key.startswith(name.removesuffix("*"))}:
            options["summary"] = options["summary"] and options["summary"].replace("none", "max")
            options["step_metric"] = (
                options["step_metric"] if self.late_axes and earlier.isdisjoint(MERGED + SHARED) else None
            )
            options["overwrite"] = options["overwrite"] if self.door != "lightning" else None
        # W&B applies a definition when it commits a row, and a merged value is placed when it is logged.
        commit_first = bool(self.in_row)
        if commit_first:
            self.commit()
        # W&B stores a summary only when its key is logged, so a merged key is logged again before the end.
        self.redefined.add(name)
        return ["define", name, options, commit_first]

    def summary(self):
        commit_first = bool(self.in_row)
        if commit_first:
            self.commit()
        name = self.dice.choice(["best", "loss", "both", "aux/a"])
        return ["summary", name, self.dice.choice([None, 1000, 2000]), commit_first]

    def other(self):
        kind = self.dice.choice(["read step", "watch"])
        self.uncommitted |= kind == "watch"
        self.in_row.add(kind) if kind == "watch" else None
        return [kind]


class Player:
    def __init__(self, program, folder, wrapped):
        import wandb

        os.makedirs(folder)
        self.program, self.folder, self.wrapped = program, os.path.abspath(folder), wrapped
        self.wandb, self.steps_read, self.model = wandb, [], None

    def play(self):
        """Returns what the program saw: each `run.step` that it read."""
        self.open()
        self.earlier_log = self.run.log
        self.perform(self.program["before"])
        if self.wrapped:
            self.wrap(
                sample_interval=0.05, flush_interval=0.05, close_timeout=120, dir=f"{self.folder}/journal"
            )
        self.perform(self.program["after"])
        if self.wrapped and self.program["ending"] == "close":
            self.tracker.close()
        self.perform(self.program["late"])
        self.run.finish()
        return self.steps_read

    def open(self):
        if self.program["door"] == "lightning":
            from lightning.pytorch.loggers import WandbLogger

            self.logger = WandbLogger(save_dir=self.folder, project="tests")
            self.run = self.logger.experiment
        elif self.program["door"] == "accelerate":
            from accelerate import Accelerator

            self.accelerator = Accelerator(cpu=True, log_with="wandb")
            self.accelerator.init_trackers("tests", init_kwargs={"wandb": {"dir": self.folder}})
            self.run = self.accelerator.get_tracker("wandb", unwrap=True)
        else:
            self.run = inside.open_wandb(dir=self.folder)

    def wrap(self, **settings):
        if self.program["door"] == "lightning":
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
        if self.program["door"] == "lightning":
            self.logger.log_metrics(values, step)
        elif self.program["door"] == "accelerate":
            self.accelerator.log(values, step=step)
        else:
            (self.tracker if self.wrapped else self.run).log(values, step=step)

    def merge_and_commit(self, values, step):
        self.merge(values, step)
        self.run.log({})

    def define(self, name, options, commit_first):
        if commit_first:
            self.run.log({})
        self.wandb.define_metric(name, **options)

    def summary(self, name, value, commit_first):
        if commit_first:
            self.run.log({})
        if value is None:
            del self.run.summary[name]
        else:
            self.run.summary[name] = value

    def read_step(self):
        self.steps_read.append(self.run.step)

    def watch(self):
        import torch

        if self.model is None:
            self.model = torch.nn.Linear(1, 1, bias=False)
            self.run.watch(self.model, log_freq=1, idx=0)
        self.model(torch.ones(1)).sum().backward()

    def await_rows(self):
        if self.wrapped:
            inside.until(lambda: "trackmerge/seconds" in self.run.summary.keys())  # noqa: SIM118
