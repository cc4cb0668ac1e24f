"""Ranks find each other however they were started."""

import sys

import pytest

import trackmerge
from tests.support import inside
from tests.support.jobs import free_port


def open_sink():
    import os

    inside.tell(f"opened-{os.getpid()}")
    return inside.FileSink()


def spawned_rank(rank, method, handed):
    """The second tracker is wrapped before the group exists, and the third is closed after it is gone."""
    early = trackmerge.wrap(open_sink)
    dist = inside.group(init_method=method, rank=rank, world_size=2)
    late = trackmerge.wrap(inside.FileSink("late.jsonl"))
    handed.log({"handed": 1 + 2 * rank})
    early.log({"early": 1 + 2 * rank})
    late.log({"late": 1 + 2 * rank})
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("method", "start"), [("env://", "spawn"), ("file://", "spawn"), ("file://", "fork")]
)
def test_mp_spawn_with_a_handed_tracker_and_no_close(job, method, start):
    def program(rank, method, start):
        import torch.multiprocessing as mp

        with trackmerge.wrap(inside.FileSink("handed.jsonl")) as handed:
            mp.start_processes(spawned_rank, (method, handed), 2, start_method=start)

    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} if method == "env://" else {}
    method += "" if env else str(job.folder / "group")
    job.run(program, env=env, beside=[open_sink, spawned_rank], method=method, start=start)
    assert job.sink().history("early") == [(0, 2)]
    assert job.sink("late.jsonl").history("late") == [(0, 2)]
    assert job.sink("handed.jsonl").history("handed") == [(0, 2)]
    assert len(list(job.folder.glob("opened-*"))) == 1
    assert len(list(job.folder.glob(".trackmerge/*/1"))) == 3
    assert job.warnings() == []


def test_rank_outranks_slurm_and_silent_ranks_hold_nothing_up(job):
    def program(rank):
        with trackmerge.wrap(open_sink) as tracker:
            if rank != 2:
                tracker.log({"loss": rank})

    job.run(program, 4, env={"SLURM_PROCID": 0, "SLURM_NTASKS": 1}, beside=[open_sink])
    assert job.sink().history("loss") == [(0, pytest.approx(4 / 3))]
    assert len(list(job.folder.glob("opened-*"))) == 1
    assert job.warnings() == []


def test_a_live_group_outranks_any_variable(job):
    def program(rank, true_rank):
        inside.group(init_method=f"file://{inside.Path('group').absolute()}", rank=true_rank, world_size=2)
        with trackmerge.wrap(open_sink) as tracker:
            tracker.log({"loss": 10 * true_rank})

    processes = []
    for rank in (0, 1):
        script = job.script(program, beside=[open_sink], true_rank=rank).rename(job.folder / f"rank{rank}.py")
        processes.append(job.spawn([sys.executable, script], {"RANK": 0, "WORLD_SIZE": 1}))
    job.wait(processes)
    assert job.sink().history("ranks/loss/rank_1") == [(0, 10)]
    assert len(list(job.folder.glob("opened-*"))) == 1


def test_independent_slurm_tasks_each_log_their_own_run(job):
    def program(rank):
        import os

        task = int(os.environ["SLURM_PROCID"])
        trackmerge.wrap(lambda: inside.FileSink(f"task{task}.jsonl")).log({"loss": task})

    script = job.script(program)
    job.wait(
        [job.spawn([sys.executable, script], {"SLURM_PROCID": task, "SLURM_NTASKS": 2}) for task in (0, 1)]
    )
    assert [job.sink(f"task{task}.jsonl").history("loss") for task in (0, 1)] == [[(0, 0)], [(0, 1)]]


def log_in_child(tracker, step):
    tracker.log({"loss": step}, step=step)


def test_copies_and_pickles_double_no_point(job):
    def program(rank):
        import copy
        import multiprocessing
        import pickle

        tracker = trackmerge.wrap(lambda: inside.open_mlflow())
        for step in (0, 2):
            copy.deepcopy(tracker).log({"loss": step}, step=step)
            pickle.loads(pickle.dumps(tracker)).log({"loss": step + 1}, step=step + 1)
        child = multiprocessing.get_context("spawn").Process(target=log_in_child, args=(tracker, 4))
        child.start()
        child.join()
        tracker.close()

    job.with_mlflow().run(program, beside=[log_in_child])
    assert sorted(job.mlflow().history("loss")) == [(step, step) for step in range(5)]


def test_loader_workers_and_forked_children_do_nothing(job):
    def program(rank):
        import os

        import torch

        tracker = trackmerge.wrap(inside.FileSink())

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                tracker.log({"worker": 1})
                return index

        for _ in range(2):  # Before and after the tracker has bound.
            for _ in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
                pass
            tracker.log({"loss": 1})
        if (child := os.fork()) == 0:
            tracker.log({"worker": 1})
            tracker.close()
            sys.exit(0)
        os.waitpid(child, 0)
        tracker.log({"loss": 1})

    job.run(program)
    assert job.sink().history("loss") == [(0, 1), (1, 1), (2, 1)]
    assert "worker" not in job.sink().keys
    assert job.warnings() == []


def test_rank_zero_does_not_wait_out_ranks_that_wait_for_it(job):
    def program(rank):
        dist = inside.group()
        tracker = trackmerge.wrap(inside.FileSink(), close_timeout=3600)
        tracker.log({"loss": rank})
        if rank == 0:
            tracker.close()
        dist.barrier()

    job.run(program, 2)
    assert job.sink().history("loss") == [(0, 0.5)]


def test_a_dtensor_that_needs_a_collective_is_skipped(job):
    dtensor = pytest.importorskip("torch.distributed.tensor")
    if not hasattr(dtensor, "Partial"):
        pytest.skip("this torch has no public DTensor")

    def program(rank):
        import torch
        from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

        inside.group()
        mesh = init_device_mesh("cpu", (2,))
        with trackmerge.wrap(inside.FileSink()) as tracker:
            if rank == 0:
                partial, whole = (
                    DTensor.from_local(torch.tensor(2.0), mesh, [p()]) for p in (Partial, Replicate)
                )
                tracker.log({"partial": partial, "whole": whole})

    job.run(program, 2)
    assert job.sink().history("whole") == [(0, 2)]
    assert "partial" not in job.sink().keys
    assert ["'partial'" in line for line in job.warnings()] == [True]


def test_importing_loads_no_tracker_framework_or_torch(job):
    def program(rank):
        inside.tell(
            "loaded", sorted({"torch", "wandb", "mlflow", "lightning", "transformers"} & set(sys.modules))
        )

    job.run(program)
    assert job.hear("loaded") == []
