"""The simulated cards keep the rules on which the other tests rest. One job of two ranks tries them all."""

import sys

import pytest

from tests.support import inside
from tests.support.jobs import ROOT

pytestmark = pytest.mark.simulated


def program(rank):
    import os
    import threading
    import time

    import pynvml
    import torch

    from tests.cuda import cards, layouts

    dist, seen = layouts.join(), {}

    def milliseconds(work):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def error_of(work):
        try:
            work()
        except RuntimeError as error:
            return str(error).partition("\n")[0]

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    seen["uuids"] = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    seen["torch's uuids"] = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A graph is launched at once, however busy the machine is.
        cards.occupy(0.1)
    seen["kernel"] = milliseconds(graph.replay)

    value, landing = torch.tensor([rank + 1.0], device="cuda"), torch.zeros(1, pin_memory=True)
    cards.stop(f"copy {rank}.told")
    landing.copy_(value, non_blocking=True)
    seen["too early"] = landing.item()
    inside.tell(f"copy {rank}")
    seen["landed"] = inside.until(landing.item)

    dist.barrier()
    cards.stop("arrive.told") if rank else None
    dist.all_reduce(value)
    if rank == 0:
        time.sleep(0.3)
        seen["ended alone"] = torch.cuda.current_stream().query()
        inside.tell("arrive")
    seen["sum"] = value.item()
    both, swapped = torch.empty(2, device="cuda", dtype=torch.half), torch.empty(2, device="cuda")
    dist.all_gather_into_tensor(both, torch.full((1,), rank - 0.5, device="cuda", dtype=torch.half))
    dist.all_to_all_single(swapped, torch.tensor([rank, rank + 10.0], device="cuda"))
    exchange = [
        dist.P2POp(dist.isend, swapped, 1 - rank),
        dist.P2POp(dist.irecv, got := swapped.clone(), 1 - rank),
    ]
    dist.batch_isend_irecv(exchange)[-1].wait()
    seen["moved"] = [both.tolist(), swapped.tolist(), got.tolist()]
    dist.destroy_process_group()

    cards.stop(f"queue {rank}.told")
    launched = []
    (launcher := threading.Thread(target=lambda: launched.extend(_sleeps(torch, rank, 2_000)))).start()
    inside.until(lambda: len(launched) > 1_000)
    launcher.join(0.3)
    seen["launched"] = len(launched)
    inside.tell(f"queue {rank}")
    launcher.join()

    (event := torch.cuda.Event()).record()
    event.synchronize()

    def capture(mode):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            cards.occupy(0)
            (
                other := threading.Thread(
                    target=lambda: seen.update({f"query, {mode}": error_of(event.query)})
                )
            ).start()
            other.join()

    for mode in ("thread_local", "global"):
        seen[f"capture, {mode}"] = error_of(lambda: capture(mode))  # noqa: B023
    cards.fail()
    seen["errors"] = [error_of(torch.cuda.synchronize) for _ in range(2)]
    inside.tell(f"seen {rank}", seen)
    os._exit(0)  # Freeing pinned memory on a failed card would abort the process.


def _sleeps(torch, card, count):
    torch.cuda.set_device(card)
    for _ in range(count):
        yield torch.empty(1, device="cuda").zero_()


@pytest.fixture(scope="module")
def seen(shared_job):
    script = shared_job.script(program, beside=[_sleeps])
    command = [sys.executable, "-m", "tests.cuda.launch", "--cards", 2, "--slow", "1=1.5", script]
    clean = {"LD_LIBRARY_PATH": None, "NVML_CARDS": None, "SIMULATED_SLOWDOWNS": None, "PYTHONPATH": ROOT}
    shared_job.wait([shared_job.spawn(command, clean)])
    return [shared_job.hear(f"seen {rank}") for rank in range(2)]


def test_torch_and_nvml_see_the_same_cards(seen):
    assert seen[0]["uuids"] == seen[0]["torch's uuids"]


def test_a_slow_card_takes_so_many_times_as_long(seen):
    assert [own["kernel"] for own in seen] == pytest.approx([100, 150], abs=20)


def test_a_copy_lands_in_stream_order_and_without_a_call(seen):
    assert [(own["too early"], own["landed"]) for own in seen] == [(0, 1), (0, 2)]


def test_a_collective_ends_after_its_last_member_arrives_and_moves_its_data(seen):
    assert not seen[0]["ended alone"]
    assert [own["sum"] for own in seen] == [3, 3]
    assert [own["moved"] for own in seen] == [
        [[-0.5, 0.5], [0, 1], [10, 11]],
        [[-0.5, 0.5], [10, 11], [0, 1]],
    ]


def test_a_full_launch_queue_blocks_the_host(seen):
    assert 1_000 < seen[0]["launched"] <= 1_024


def test_another_threads_query_breaks_only_a_global_capture(seen):
    assert seen[0]["query, thread_local"] is seen[0]["capture, thread_local"] is None
    assert "not permitted when stream is capturing" in seen[0]["query, global"]
    assert "previous error during capture" in seen[0]["capture, global"]


def test_a_failed_card_stays_failed(seen):
    assert seen[0]["errors"] == ["CUDA error: an illegal memory access was encountered"] * 2
