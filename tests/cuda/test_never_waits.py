"""trackmerge adds no wait for a card to a training step, and its own threads never call CUDA."""

import pytest

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked

pytestmark = pytest.mark.simulated
CASES = ("ddp", "fsdp2", "tensor", "pipeline", "ddp compiled", "ddp with GradScaler")
STEPS = 100  # DDP itself waits once in so many, so the runs with and without trackmerge have the same share.


def program(rank, cases, steps):
    import os
    import threading
    from pathlib import Path

    import torch

    from tests.cuda import cards, layouts

    dist, counts = layouts.join(), {}
    layouts.PLAN.seconds = {"forward": 0.001, "backward": 0.001}

    def waits_in(step, log):
        def total():
            return sum(own["synchronisation"] for own in cards.calls().values())

        before = total()
        for number in range(steps):
            log(step(), number)
        after = total()
        torch.cuda.synchronize()
        return after - before

    def scaled(training):
        scaler, inputs = torch.amp.GradScaler(), torch.ones(2, layouts.WIDTH, device="cuda")

        def step():
            scaler.scale(loss := training.model(inputs).sum()).backward()
            scaler.step(training.optimizer)
            scaler.update()
            return loss

        return step

    for case in cases:
        training = layouts.build(case.split()[0], compiled="compiled" in case)
        layouts.PLAN.kernels = 0
        step = scaled(training) if "GradScaler" in case else training.step
        for _ in range(12):
            step()
        without = waits_in(step, lambda loss, number: None)
        with trackmerge.wrap(inside.FileSink(case), dir=f"{case} journal", sample_interval="50ms") as tracker:
            tracker.instrument(training.model)

            def log(loss, number, tracker=tracker):
                with tracker.timed("logging"):
                    tracker.log({"loss": loss, "step": torch.full((), number, device="cuda")}, number)
                    tracker.log(
                        {"each": torch.ones(3, device="cuda")}, number, weight=torch.ones(3, device="cuda")
                    )

            counts[case] = [without, waits_in(step, log)]

    with trackmerge.wrap(None, dir="hang", stall_timeout=3) as tracker:
        tracker.log({"loss": 1})
        inside.hear("named", timeout=200) if rank else None
        dist.all_reduce(value := torch.ones(1, device="cuda"))
        value.item()

    def is_torchs(thread):
        """Ours are Python's threads, and have ended by now."""
        ours = {each.native_id for each in threading.enumerate() if type(each) is not threading._DummyThread}
        return Path(f"/proc/{os.getpid()}/task/{thread}").exists() and thread not in ours

    others = {thread: own for thread, own in cards.calls().items() if thread != threading.get_native_id()}
    inside.tell(f"counts {rank}", counts)
    inside.tell(f"torch's threads {rank}", sum(map(is_torchs, others)))
    inside.tell(f"our calls {rank}", [own for thread, own in others.items() if own and not is_torchs(thread)])
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(shared_job):
    parent = forked.start(shared_job, program, 2, cases=CASES, steps=STEPS)
    inside.until(lambda: findings_in(shared_job.folder / "hang") or parent.poll(), 280, "the hang's finding")
    shared_job.tell("named")
    shared_job.wait([parent])
    return shared_job


@pytest.mark.parametrize("case", CASES)
def test_a_step_waits_for_its_card_no_more_often_than_without_trackmerge(ranks, case):
    for rank in range(2):
        without, with_trackmerge = ranks.hear(f"counts {rank}")[case]
        assert with_trackmerge == without
        assert (without >= STEPS) == ("GradScaler" in case)  # It reads whether a gradient is infinite.
    assert ranks.sink(case).history("step") == [(step, step) for step in range(STEPS)]
    assert len(ranks.sink(case).values("time/forward_ms")) >= STEPS - 1


def test_no_thread_of_ours_calls_cuda_in_training_or_in_a_hang(ranks):
    assert findings_in(ranks.folder / "hang")[0].ranks == (1,)
    for rank in range(2):
        assert ranks.hear(f"torch's threads {rank}") >= 2  # The count does see autograd and the watchdog.
        assert ranks.hear(f"our calls {rank}") == []
