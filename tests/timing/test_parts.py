"""Loading, pauses and MFU, on a clock that the test moves."""

import re

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, dataloader

from tests.timing import models
from tests.timing.test_step_axis import instrumented
from trackmerge.probes.peaks import peak_flops


class Slow(Dataset):
    def __init__(self, pause):
        self.pause = pause

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.pause("load")
        return torch.ones(8)


def totals(run):
    return {key[5:-3]: round(sum(run.values(key))) for key in run.keys if re.fullmatch(r"time/\w+", key)}


def approximately(**parts):
    return pytest.approx({"backward": 0, "sync": 0, "optimizer": 0, "other": 0, **parts}, abs=2)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("where", ["before", "within", "after"])
def test_loading_is_data_wherever_in_the_step_it_is(timed_job, where, by_hand):
    job = timed_job()
    model, optimizer, pause = instrumented(job, load=200, forward=50, logging=10)
    batches = iter(DataLoader(Slow(pause)))

    def fetch(place):
        if place == where and by_hand:
            with job.timers[0].timed("data"):
                pause("load")
        elif place == where:
            next(batches)

    for step in range(5):
        pause("logging")
        fetch("before")
        loss = model(torch.ones(2, 8)).mean()
        fetch("within")
        loss.backward()
        fetch("after")
        optimizer.step()
        job.ranks[0].log({"loss": loss}, step)
    run = job.finish()
    assert totals(run) == approximately(data=1000, forward=250, other=40, step=1290)
    assert [step for step, _ in run.history("time/data_ms")] == list(range(5))


def test_the_loader_is_as_it_was_after_closing(timed_job):
    before = DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__
    job = timed_job(2)
    instrumented(job, 0), instrumented(job, 1)
    assert DataLoader.__iter__ is not before[0]
    job.finish()
    assert (DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__) == before


@pytest.mark.parametrize(("name", "kind"), [("checkpoint", None), ("upload", "pause")])
@pytest.mark.parametrize("hooks", [True, False])
def test_a_pause_is_no_data_and_no_part_of_a_step(timed_job, name, kind, hooks):
    job = timed_job()
    timed, pause = job.timers[0].timed, models.Pauses(forward=100, save=1000)
    model = models.Model(pause)
    optimizer = models.Optimizer(model.parameters(), pause)
    if hooks:
        job.timers[0].instrument(model, None)
    for step in range(30):
        with timed("work" if hooks else "step"):
            job.ranks[0].log({"loss": models.train_step(model, optimizer, pause)}, step)
            if step % 10 == 9:
                with timed(name, kind):
                    pause("save")
    run = job.finish()
    assert run.history(f"time/{name}_ms") == [(step, pytest.approx(1000, abs=1)) for step in (9, 19, 29)]
    assert totals(run)["step"] == pytest.approx(3000, abs=5)
    assert totals(run).get("data", 0) < 5


def test_an_evaluation_has_its_loading_and_a_checkpoint_within_it_is_its_own(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, load=20, forward=50, save=300)
    timed, batches = job.timers[0].timed, iter(DataLoader(Slow(pause)))

    def evaluate():
        with torch.no_grad():
            for _ in range(3):
                model.eval()(next(batches))
        model.train()

    for step in range(4):
        next(batches)
        models.train_step(model, optimizer, pause)
        if step == 1:
            evaluate()
        if step == 3:
            with timed("evaluation"):
                evaluate()
                with timed("checkpoint"):
                    pause("save")
    assert totals(job.finish()) == approximately(
        data=80, forward=200, step=280, evaluation=420, checkpoint=300
    )


def test_a_long_pass_over_a_loader_keeps_little(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, load=1)
    for _ in range(20):
        list(DataLoader(Slow(pause)))
    assert len(job.timers[0]._works.steps.stretches) <= 2_000
    models.train_step(model, optimizer, pause)
    assert totals(job.finish())["data"] == pytest.approx(2020, abs=5)


def test_a_kind_that_does_not_exist_is_refused(timed_job):
    with pytest.raises(ValueError, match="'work', 'wait' or 'pause', not 'idle'"):
        timed_job().timers[0].timed("x", "idle")


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize(("card", "peak"), [("NVIDIA H100 80GB HBM3 GPU-1", None), ("", 989e12)])
def test_mfu_is_the_steps_flops_over_the_peak(timed_job, caplog, hooks, card, peak):
    caplog.set_level("INFO", "trackmerge")
    job = timed_job()
    (rank,) = job.ranks
    rank.frames.sampler.gpu = card
    rank.context.facts.describe(None, 98.9e12, peak)
    job.advance()
    parts = instrumented(job, forward=250) if hooks else None
    for step in range(4):
        models.train_step(*parts) if hooks else job.clock.sleep(0.25)
        rank.log({"loss": 1}, step)
    assert job.finish().values("rate/mfu_percent") == pytest.approx([40] * (3 + hooks), rel=1e-3)
    assert caplog.text.count("a share of 989 TFLOP/s") == 1


@pytest.mark.parametrize("card", ["Mystery 9000 GPU-1", ""])
def test_an_unknown_card_gets_no_mfu_and_one_hint(timed_job, caplog, card):
    caplog.set_level("INFO", "trackmerge")
    job = timed_job(2)
    for number, rank in enumerate(job.ranks):
        rank.frames.sampler.gpu = card
        rank.context.facts.describe(None, 1e12, None)
        job.advance()
        parts = instrumented(job, number)
        for _ in range(4):
            models.train_step(*parts)
    assert "rate/mfu_percent" not in job.finish().keys
    assert caplog.text.count("describe(peak_flops=...)") == 1


@pytest.mark.parametrize(
    ("card", "teraflops"),
    [
        ("NVIDIA H100 PCIe GPU-a", 756),
        ("NVIDIA H100 NVL GPU-a", 835),
        ("NVIDIA H20 GPU-a", 148),
        ("NVIDIA GH200 480GB GPU-a", 989),
        ("NVIDIA GB200 GPU-a", 2500),
        ("NVIDIA A100-SXM4-80GB GPU-a; NVIDIA A100-SXM4-80GB GPU-b", 624),
        ("AMD Instinct MI300X 1f", 1300),
        ("NVIDIA RTX A1000 GPU-a", None),
        ("NVIDIA T4 GPU-0123-a100-b200", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb MIG-a", None),
        ("AMD Instinct MI300X 1f renderD129", None),
    ],
)
def test_peaks_by_card(card, teraflops):
    assert peak_flops(card) == (teraflops and teraflops * 1e12)


@pytest.mark.parametrize(
    ("facts", "error"),
    [(("1", None, None), TypeError), ((-1, None, None), ValueError), ((None, "1e12", None), TypeError)]
    + [((None, None, peak), ValueError) for peak in (0, float("nan"), 10**400)],
)
def test_describe_refuses_what_is_no_such_number(timed_job, facts, error):
    with pytest.raises(error, match="trackmerge: "):
        timed_job().ranks[0].context.facts.describe(*facts)
