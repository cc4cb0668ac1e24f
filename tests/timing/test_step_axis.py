"""Times land on the user's steps, wherever and however often the user logs."""

import pytest
import torch

from tests.timing import models


def instrumented(job, rank=0, give_optimizer=True, **pauses):
    pause = models.Pauses(**pauses)
    model = models.Model(pause)
    optimizer = models.Optimizer(model.parameters(), pause)
    job.timers[rank].instrument(model, optimizer if give_optimizer else None)
    return model, optimizer, pause


def steps(run, phase="forward"):
    return [step for step, _ in run.history(f"time/{phase}_ms")]


def assert_measured(run, phase, taken, slack=5):
    measured = run.values(f"time/{phase}_ms")
    errors = [got - real[phase] for got, real in zip(measured, taken, strict=True)]
    assert min(errors) > -1e-9
    assert min(errors) < slack


@pytest.mark.parametrize("start", [0, 1, 1_000_000])
@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("before_the_optimizer", [True, False])
def test_each_step_has_its_times(timed_job, start, every, before_the_optimizer):
    job = timed_job()
    model, optimizer, pause = instrumented(job)
    for step in range(start, start + 25):
        loss = models.backward(model, pause)
        if not before_the_optimizer:
            optimizer.step()
        if step % every == 0:
            job.ranks[0].log({"loss": loss}, step)
        if before_the_optimizer:
            optimizer.step()
    run = job.finish()
    for phase in ("data", "forward", "backward", "sync", "optimizer", "step"):
        assert steps(run, phase) == list(range(start, start + 25))


@pytest.mark.parametrize("give_optimizer", [True, False])
@pytest.mark.parametrize("logs", ["never", "without a step", "each micro-batch", "each step"])
def test_micro_batches_add_up(timed_job, logs, give_optimizer):
    job = timed_job()
    model, optimizer, pause = instrumented(job, give_optimizer=give_optimizer, data=16, forward=16)
    taken = []
    for step in range(4):
        for _ in range(3):
            loss = models.backward(model, pause)
            if logs in ("without a step", "each micro-batch"):
                job.ranks[0].log({"loss": loss}, step if logs == "each micro-batch" else None)
        optimizer.step()
        if logs == "each step":
            job.ranks[0].log({"loss": loss}, step)
        taken.append(pause.take())
    run = job.finish()
    assert steps(run) == [0, 1, 2, 3]
    assert_measured(run, "data", taken, slack=15)
    assert_measured(run, "forward", taken, slack=15)


@pytest.mark.parametrize("axis", [list(range(500, 512)), [0, 1, 2, 3] * 3])
def test_ranks_that_never_log_share_rank_0s_steps(timed_job, axis):
    job = timed_job(2)
    for rank in range(2):
        parts = instrumented(job, rank)
        for step in axis:
            loss = models.train_step(*parts)
            if rank == 0:
                job.ranks[0].log({"loss": loss}, step)
        job.timers[rank].stop()
    assert job.finish().history("ranks/time/forward_ms/count") == [(step, 2) for step in axis]


@pytest.mark.parametrize("hooks", [True, False])
def test_a_log_on_the_epochs_number_does_not_move_the_times(timed_job, hooks):
    job = timed_job()
    parts = instrumented(job) if hooks else None
    for step in range(26):
        with job.timers[0].timed("work"):
            if parts:
                models.train_step(*parts)
        if step % 5 == 0:
            job.ranks[0].log({"loss": 1}, step)
        if step % 8 == 7:
            job.ranks[0].log({"epoch_loss": 1}, step // 8)
    assert sorted(steps(job.finish(), "work")) == list(range(26))


def test_logs_of_long_epochs_alone_leave_times_on_the_optimizers_count(timed_job):
    job = timed_job()
    parts = instrumented(job)
    for epoch in range(2):
        for _ in range(140):
            models.train_step(*parts)
        job.ranks[0].log({"loss": 1}, epoch)
    assert steps(job.finish()) == list(range(280))


def test_a_job_that_never_logs_reports_while_it_runs(timed_job):
    job = timed_job()
    parts = instrumented(job)
    for _ in range(150):
        models.train_step(*parts)
    job.advance(1)
    assert steps(job.run())[:145] == list(range(145))


@pytest.mark.parametrize("mode", ["no_grad", "eval", "inference"])
def test_evaluation_is_no_part_of_a_step(timed_job, mode):
    job = timed_job()
    model, optimizer, pause = instrumented(job, data=4, load=4, forward=8)
    taken = []
    for step in range(100, 108):
        loss = models.train_step(model, optimizer, pause)
        taken.append(pause.take())
        if step % 4 == 0:
            job.ranks[0].log({"loss": loss}, step)
        if mode == "no_grad" and step % 3 == 2:
            continue
        model.train(mode == "no_grad")
        with torch.inference_mode(mode == "inference"), torch.set_grad_enabled(mode == "eval"):
            for batch, _ in enumerate(
                torch.utils.data.DataLoader(range(2), collate_fn=lambda _: pause("load"))
            ):
                job.ranks[0].log({"validation": model(torch.ones(2, 8)).mean()}, batch)
        model.train()
        pause.take()
    run = job.finish()
    assert steps(run) == list(range(100, 108))
    assert_measured(run, "data", taken)
    assert_measured(run, "forward", taken)
    assert min(run.values("time/step_ms")) < 12 + 24


def test_a_forward_without_gradients_in_every_step_is_part_of_it(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, data=6, forward=6)
    for _ in range(6):
        pause("data")
        with torch.no_grad():
            model(torch.ones(2, 8))
        models.train_step(model, optimizer, pause)
    run = job.finish()
    assert steps(run) == list(range(6))
    assert min(run.values("time/data_ms")[2:] + run.values("time/forward_ms")[2:]) >= 12


def test_a_model_that_trains_in_eval_mode_is_timed(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, forward=6)
    model.eval()
    taken = [(models.train_step(model, optimizer, pause), pause.take())[1] for _ in range(4)]
    assert_measured(job.finish(), "forward", taken)


def test_work_in_a_closure_is_not_the_optimizers(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job, data=6, forward=8, backward=10, optimizer=12)
    taken = []
    for step in range(4):
        closure = lambda: models.backward(model, pause)  # noqa: E731
        assert (optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)).requires_grad
        taken.append(pause.take())
    run = job.finish()
    for phase in ("data", "forward", "backward", "optimizer"):
        assert_measured(run, phase, taken)


def test_two_models_with_an_optimizer_each_make_one_step(timed_job):
    job = timed_job()
    first, first_optimizer, pause = instrumented(job, forward=6, optimizer=6)
    second = models.Model(pause)
    second_optimizer = models.Optimizer(second.parameters(), pause)
    for _ in range(2):
        job.timers[0].instrument(second, [first_optimizer, second_optimizer])
    unrelated = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    taken = []
    for step in range(7, 11):
        models.train_step(first, first_optimizer, pause)
        job.ranks[0].log({"loss": models.train_step(second, second_optimizer, pause)}, step)
        unrelated.step()
        unrelated.step()
        taken.append(pause.take())
    run = job.finish()
    assert steps(run) == [7, 8, 9, 10]
    assert_measured(run, "forward", taken)
    assert_measured(run, "optimizer", taken)


@pytest.mark.parametrize("stages", [["head", "", ""], ["head", "body", "head"]])
def test_times_go_on_under_another_optimizer(timed_job, stages):
    job = timed_job()
    model, _, pause = instrumented(job, give_optimizer=False)
    optimizers = [models.Optimizer(model.get_submodule(part).parameters(), pause) for part in stages]
    for step in range(15):
        job.ranks[0].log({"loss": models.train_step(model, optimizers[step // 5], pause)}, step)
    # An optimizer that comes back is at first taken to be the second one of a step.
    assert steps(job.finish()) == [step for step in range(15) if step != 10 or "body" not in stages]


def test_optimizers_that_share_parameters_from_the_start_make_one_step(timed_job):
    job = timed_job()
    model, optimizer, pause = instrumented(job)
    second = models.Optimizer(model.head.parameters(), pause)
    for _ in range(4):
        models.train_step(model, optimizer, pause)
        models.train_step(model, second, pause)
    assert steps(job.finish()) == [0, 1, 2, 3]


def test_updates_by_hand_need_no_optimizer(timed_job):
    job = timed_job()
    model, _, pause = instrumented(job, give_optimizer=False, backward=6)
    taken = []
    for step in range(20, 24):
        loss = [models.backward(model, pause) for _ in range(2)][-1]
        job.ranks[0].log({"loss": loss}, step)
        taken.append(pause.take())
    run = job.finish()
    assert steps(run) == [20, 21, 22, 23]
    assert_measured(run, "backward", taken)


def test_a_frameworks_step_beats_the_logs(timed_job):
    job = timed_job()
    parts = instrumented(job)
    job.timers[0].framework_step = lambda: step
    for step in range(40, 46):
        job.ranks[0].log({"validation": models.train_step(*parts)}, step % 2)
    assert steps(job.finish()) == list(range(40, 46))


def test_timers_can_stop_and_start_again(timed_job):
    job = timed_job()
    (timers,) = job.timers
    model, optimizer, pause = instrumented(job)
    for step in range(6):
        if step == 2:
            timers.stop()
        if step == 4:
            timers.start()
            timers.instrument(model, optimizer)
        job.ranks[0].log({"loss": models.train_step(model, optimizer, pause)}, step)
    assert steps(job.finish()) == [0, 1, 4, 5]


def test_every_n_steps_gives_one_point_for_each_window(timed_job):
    job = timed_job(every_n_steps=5)
    parts = instrumented(job)
    for step in range(15):
        job.ranks[0].log({"loss": models.train_step(*parts)}, step)
    assert steps(job.finish()) == [4, 9, 14]
