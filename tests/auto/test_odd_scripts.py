"""What other people's scripts do to their models, their optimizers and their processes."""

import os
import sys
import time

import pytest

import trackmerge
from tests.auto.launching import PATIENT, RUN
from tests.integrations.starting import FORK
from tests.support import inside
from tests.support.commands import command, export, summary
from tests.support.findings import findings_in


def run(job, program, *, launcher=(sys.executable,), code=0, **options):
    process = job.spawn([*RUN, "--", *launcher, job.script(program, **options)], PATIENT)
    assert job.wait([process], check=False) == [code], job.output()


def curve(job, key):
    return [
        (int(row["step"]), float(row["value"]))
        for row in export(job.journal())
        if (row["key"], row["rank"]) == (key, "0")
    ]


def many_models(_):
    import torch

    def make(number):
        model = type(f"Model{number}", (torch.nn.Linear,), {})(2, 1)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    losses, early = [], [make(number) for number in range(10)]
    for number in range(20):
        model, optimizer = early[number] if number < 10 else make(number)
        for _ in range(10):
            (loss := model(torch.ones(2)).square().sum()).backward()
            optimizer.step()
            losses.append(loss.item())
    inside.tell("losses", losses)


def test_models_in_turn_each_have_their_own_steps_and_losses(job):
    run(job, many_models)
    assert curve(job, "backward_loss") == list(enumerate(job.hear("losses")))
    assert summary(job.journal())["steps"] == 200
    assert (
        len(curve(job, "time/forward_ms")) >= 190
    )  # A model that was made early is found at its second step.


def scaled(_):
    import torch

    models = [torch.nn.Linear(2, 1) for _ in range(2)]
    optimizers, scaler = (
        [torch.optim.SGD(each.parameters(), lr=0.01) for each in models],
        torch.amp.GradScaler("cpu"),
    )
    losses = []
    for step in range(6):
        losses.append([])
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            parts = [model(torch.randn(2)).square().sum() / 4 for _ in range(4)]
            for part in parts:
                scaler.scale(part).backward()
            if step == 2:
                model.bias.grad.fill_(float("inf"))  # The scaler skips this step.
            scaler.step(optimizer)
            losses[-1].append(sum(parts).item())
        scaler.update()
    inside.tell("losses", losses)


def test_the_loss_is_the_sum_over_micro_batches_without_the_scalers_factor(job):
    pytest.importorskip("torch", "2.3", reason="GradScaler works only on a GPU")
    run(job, scaled)
    for key, losses in zip(
        ("backward_loss", "backward_loss_2"), zip(*job.hear("losses"), strict=True), strict=True
    ):
        assert curve(job, key) == [(step, pytest.approx(loss)) for step, loss in enumerate(losses)]


def converting(_):
    import copy
    import pickle

    import torch

    model, ones = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.ones(1, 2)
    optimizer, graphs = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(4):  # In the first steps, every module's call is still watched.
        model(ones).sum().backward()
        optimizer.step()
        others = []
        if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
            others += [torch.jit.script(model), torch.jit.script(copy.deepcopy(model))]
            others += [torch.jit.trace(model, ones)]
        others += [torch.export.export(model, (ones,)).module(), torch.fx.symbolic_trace(model)]
        others += [
            torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph.forward)
        ]
        assert b"trackmerge" not in (data := pickle.dumps((model, optimizer)))
        assert all(torch.equal(other(ones), model(ones)) for other in [*others, pickle.loads(data)[0]])
    inside.tell("graphs", len(graphs))


def test_a_model_can_be_scripted_traced_exported_compiled_and_pickled(job, bare):
    run(job, converting)
    bare.run(converting)
    assert (job.hear("graphs"), job.warnings()) == (bare.hear("graphs"), [])


def like_hydra(rank, fails):
    import contextlib
    import traceback

    import torch

    os.makedirs("outputs", exist_ok=True)
    os.chdir("outputs")
    inside.group()
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), lr=0.01)
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    try:
        for step in range(5):
            model(torch.ones(2)).backward()
            optimizer.step()
            if fails and (rank, step) == (1, 3):
                raise KeyError("a bad shard")
    except Exception:
        traceback.print_exc()
        sys.exit(1)


@pytest.mark.parametrize("fails", [True, False])
def test_an_error_that_a_library_catches_fails_the_job_whose_journal_is_where_it_started(job, fails):
    run(job, like_hydra, launcher=[*FORK, "torch._dynamo"], code=int(fails), fails=fails)
    found = summary(job.journal())
    assert found["outcome"] == ("failed" if fails else "finished")
    assert [(each["ranks"], "a bad shard" in each["text"]) for each in found["findings"]] == [
        ([1], True)
    ] * fails


def task(_):
    import torch

    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), lr=0.01)
    model(torch.ones(2)).backward()
    optimizer.step()


def pools(_):
    import concurrent.futures
    import multiprocessing

    import torch._dynamo  # noqa: F401

    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        pool.map(task, range(4))
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
        list(executor.map(task, range(4)))


def test_the_workers_of_a_pool_are_no_ranks(job):
    run(job, pools, beside=[task])
    assert not (job.folder / ".trackmerge").exists() and job.output() == ""


def crowded(_):
    import gc

    import psutil
    import torch

    heap = [[] for _ in range(2_000_000)]
    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), lr=0.01)
    gc.disable()
    batches = iter(torch.utils.data.DataLoader(torch.ones(99, 2), num_workers=1))
    before = psutil.Process().memory_full_info().uss
    for _ in range(3):
        model(next(batches)).backward()
        optimizer.step()
    inside.tell("grown", (psutil.Process().memory_full_info().uss - before) / (len(heap) * 64))


def test_finding_the_model_copies_no_memory_that_is_shared_with_workers(job):
    run(job, crowded)
    assert job.hear("grown") < 0.3


def slow_to_wrap(_):
    import glob

    inside.group(rank=0, world_size=1, init_method=f"file://{os.getcwd()}/store")
    inside.until(lambda: glob.glob(".trackmerge/*/report.html"))
    with trackmerge.wrap(None, dir="own") as tracker:
        tracker.log({"loss": 1})


def test_a_script_that_takes_long_to_reach_wrap_leaves_only_its_own_journal(job):
    run(job, slow_to_wrap)
    assert not (job.folder / ".trackmerge").exists()
    assert len(list(job.folder.glob("own/*/1/manifest.json"))) == 1


def hanging_in_a_save(rank):
    import torch

    class Stuck:
        def __reduce__(self):
            while (rank, step) == (1, 7) and not os.path.exists("go"):
                time.sleep(1)
            return int, ()

    inside.group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):  # noqa: B007
        model(torch.ones(2)).backward()
        optimizer.step()
        torch.save(Stuck(), f"saved-{rank}")
    inside.leave_group()


def test_a_hang_is_told_with_the_last_whole_step_and_without_our_frames(job):
    line = [*RUN, "--stall-timeout=2s", "--", *FORK, "torch._dynamo", job.script(hanging_in_a_save)]
    process, journal = job.spawn(line, PATIENT), job.folder / ".trackmerge"
    stall = inside.until(lambda: next((each for each in findings_in(journal) if each.kind == "stall"), None))
    (job.folder / "go").touch()
    job.wait([process])
    assert stall.ranks == (1,) and "after step 7" in stall.text and "in __reduce__" in stall.text
    assert os.path.dirname(trackmerge.__file__) not in stall.text
    assert "The stall is over" in " ".join(command("summary", job.journal()).split())
