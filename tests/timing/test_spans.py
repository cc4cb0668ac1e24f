"""What is a phase, what is a pause, and which steps are split, on a clock that the test moves."""

import io
import threading

import pytest
import torch

from tests.support.commands import summary
from tests.timing import models
from tests.timing.test_parts import totals
from tests.timing.test_step_axis import instrumented, steps

ONES = torch.ones(2, 8)


def account(job, monkeypatch):
    monkeypatch.setattr("time.time", job.clock.wall)
    job.finish()
    return summary(job.attempt.folder.parent)


def test_a_gap_is_other_wherever_it_lies(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=50, gap=100)
    for _ in range(4):
        loss = model(ONES).mean()
        pause("gap")
        loss.backward()
        pause("gap")
        optimizer.step()
        pause("gap")
    found = totals(job.finish())
    assert (found["forward"], found["other"], found["sync"], "data" in found) == (200, 1100, 0, False)


@pytest.mark.parametrize(("calls", "part"), [(1, "forward"), (2, "forward"), (5, "other")])
def test_inference_in_every_step_is_no_evaluation_from_the_first_step_on(timed_job, calls, part):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=10)
    for _ in range(6):
        with torch.no_grad():
            for _ in range(calls):
                model(ONES)
        models.train_step(model, optimizer, pause)
    found = totals(job.finish())
    assert "evaluation" not in found
    assert found[part] == pytest.approx(60 * calls + 60 * (part == "forward"), abs=1)


def test_an_evaluation_longer_than_the_timeline_holds_is_whole(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=1)
    for _ in range(3):
        models.train_step(model, optimizer, pause)
    with torch.no_grad():
        for _ in range(2_500):
            model.eval()(ONES)
    run = job.finish()
    assert run.history("time/evaluation_ms") == [(2, pytest.approx(2_525, abs=5))]


def save_with_safetensors(folder, slow):
    from safetensors.torch import save_file

    class Tensors(dict):
        def items(self):
            slow()
            return super().items()

    save_file(Tensors(weight=ONES), folder / "saved")


def save_with_dcp(folder, slow):
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def finish(self, *arguments, **options):
            slow()
            return super().finish(*arguments, **options)

    dcp.save({"weight": ONES}, storage_writer=Writer(folder / "saved"), no_dist=True)


def save_by_an_imported_name(folder, slow, save=torch.save):
    class Large:
        def __reduce__(self):
            slow()
            return int, ()

    save(Large(), io.BytesIO())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("save", [save_with_safetensors, save_with_dcp, save_by_an_imported_name])
def test_saves_are_found(timed_job, tmp_path, save):
    save(tmp_path, lambda: None)
    job = timed_job()
    model, optimizer, pause = instrumented(job, save=500)
    for step in range(3):
        models.train_step(model, optimizer, pause)
        if step == 1:
            save(tmp_path, lambda: pause("save"))
    assert job.finish().history("time/checkpoint_ms") == [(1, pytest.approx(pause.take()["save"], abs=1))]


@pytest.mark.parametrize("hooks", [True, False])
def test_a_checkpoint_in_the_background_costs_the_run_nothing(timed_job, monkeypatch, hooks):
    job, pause = timed_job(), models.Pauses(forward=100)
    timed, model = job.timers[0].timed, models.Model(pause)
    optimizer = models.Optimizer(model.parameters(), pause)
    if hooks:
        job.timers[0].instrument(model, None)
    begun, trained = threading.Event(), threading.Event()

    def save():
        with timed("checkpoint"):
            begun.set()
            trained.wait(60)

    (saver := threading.Thread(target=save)).start()
    assert begun.wait(60)
    for step in range(10):
        with timed("step"):
            job.ranks[0].log({"loss": models.train_step(model, optimizer, pause)}, step)
    trained.set()
    saver.join()
    found = account(job, monkeypatch)
    assert (found["seconds"]["checkpoint"], found["goodput"]) == (0, pytest.approx(1, abs=0.01))
    assert job.run().values("time/background_checkpoint_ms") == [pytest.approx(1000, abs=1)]


@pytest.mark.parametrize(("forward", "split"), [(20, 500 + 5 * 6), (250, 800)])
def test_short_steps_are_later_split_only_now_and_then(timed_job, monkeypatch, forward, split):
    job = timed_job()
    model, optimizer, pause = instrumented(job, data=5, forward=forward, rare=3_000, save=1_000)
    for step in range(800):
        models.train_step(model, optimizer, pause)
        if step == 600:
            pause("rare")
            with job.timers[0].timed("checkpoint"):
                pause("save")
        if step % 100 == 0:
            job.receive(job.ranks[0].frame())
    found = account(job, monkeypatch)
    assert (steps(job.run(), "step"), len(steps(job.run()))) == (list(range(800)), split)
    expected = {"compute": 0.8 * forward, "data": 4, "other": 3, "checkpoint": 1}
    assert {part: found["seconds"][part] for part in expected} == pytest.approx(expected, abs=0.05)
    step_ms = found["step_ms"]
    assert step_ms["forward"] == pytest.approx(forward, rel=0.01)
    assert step_ms.pop("step") == pytest.approx(sum(step_ms.values()))


def test_a_rate_is_the_whole_amount_over_the_whole_time(timed_job, monkeypatch):
    job = timed_job()
    for step in range(41):
        job.ranks[0].log({"tokens": 900 if step % 2 else 100}, step, reduce="sum")
        job.advance(1)
    assert account(job, monkeypatch)["rates"]["rate/tokens_per_second"] == pytest.approx(500, rel=0.03)


def test_an_optimizer_that_raises_leaves_timing_intact(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=10)
    optimizer.share = None
    with pytest.raises(TypeError):
        models.train_step(model, optimizer, pause)
    optimizer.share = 1
    for _ in range(4):
        models.train_step(model, optimizer, pause)
    assert totals(job.finish())["forward"] == 50
    assert len(steps(job.run())) == 4


def test_an_evaluation_before_the_first_step_is_one(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=10)
    with torch.no_grad():
        for _ in range(9):
            model(ONES)
    for _ in range(4):
        models.train_step(model, optimizer, pause)
    found = totals(job.finish())
    assert (found["evaluation"], found["forward"]) == (90, 40)


def test_the_first_evaluation_of_a_network_within_the_trained_task_is_seen(timed_job):
    class Task(torch.nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, inputs):
            return self.network(inputs).mean()

    job, pause = timed_job(), models.Pauses(forward=10)
    task = Task(models.Model(pause))
    job.timers[0].instrument(task, optimizer := models.Optimizer(task.parameters(), pause))
    for step in range(6):
        task(ONES).backward()
        optimizer.step()
        with torch.no_grad():
            for _ in range(5 * (step == 3)):
                task.network(ONES)
    assert totals(job.finish())["evaluation"] == pytest.approx(50, abs=1)


def test_a_step_that_never_ends_is_no_step(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=10, hang=9_000)
    for _ in range(4):
        models.train_step(model, optimizer, pause)
    model(ONES)
    pause("hang")
    assert job.finish().values("time/step_ms") == pytest.approx([10] * 4, abs=1)


@pytest.mark.parametrize("framework", [False, True])
@pytest.mark.parametrize("where", ["after the loader", "in the loader", "in forward"])
def test_a_hang_that_ends_the_job_is_no_step_time(timed_job, monkeypatch, where, framework):
    job, step = timed_job(), 0
    job.timers[0].framework_step = (lambda: step) if framework else None
    model, optimizer, pause = instrumented(job, forward=100, load=50, hang=30_000)

    def hang(here, *_):
        if (step, here) == (10, where):
            pause("hang")
            job.timers[0].stop()  # As a signal would.

    def load(batch):
        pause("load")
        hang("in the loader")

    batches = iter(torch.utils.data.DataLoader(range(11), collate_fn=load))
    model.register_forward_hook(lambda *_: hang("in forward"))
    for step in range(11):  # noqa: B007
        next(batches)
        hang("after the loader")
        model(ONES).mean().backward()
        optimizer.step()
    found = account(job, monkeypatch)
    assert (found["steps"], found["step_ms"]["step"]) == (10, pytest.approx(150, abs=6))
    assert found["seconds"]["other"] == pytest.approx(30, abs=0.3)
