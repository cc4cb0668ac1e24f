"""One entry in the registry is all that a new backend needs outside its own file."""

import os
import signal

import trackmerge
from tests.support import inside
from tests.support.jobs import ROOT
from tests.support.simulation import any_sink
from trackmerge.journal.attempt import Attempt
from trackmerge.publish.resend import has_unsent

# Every process of the job runs this as it starts.
ENTRY = """
from tests.backends.toy import ToyBackend
from trackmerge.backends import registry

registry.BACKENDS.append(ToyBackend())
"""


def test_a_new_backend_is_written_from_the_hub_survives_its_death_and_is_completed_by_sync(job):
    def program(rank):
        from tests.backends.toy import ToyRun

        with trackmerge.wrap(ToyRun("toy/run.jsonl"), flush_interval=0.1, close_timeout=4) as tracker:
            if rank == 0:
                inside.tell("hub", inside.hub_pid())
            for step in range(9):
                inside.hear(f"part-{step // 3}")
                tracker.log({"loss": step + rank}, step=step)
                tracker.flush()

    def delivered(part):
        job.tell(f"part-{part}")
        inside.until(lambda: len(job.sink("toy/run.jsonl").history("loss")) == 3 * (part + 1))
        return job.sink("toy/run.jsonl").values("writer")[-1]

    def cursor_is_saved():
        return not has_unsent(Attempt(job.journal() / "1"), 0, any_sink())

    for folder in ("site", "toy"):
        (job.folder / folder).mkdir()
    (job.folder / "site/sitecustomize.py").write_text(ENTRY)
    job.env |= {"PYTHONPATH": f"{job.folder / 'site'}:{ROOT}", "TRACKMERGE_SAMPLE_INTERVAL": "off"}
    ranks = job.start(program, 2)
    assert delivered(0) == job.hear("hub")
    inside.until(cursor_is_saved)
    os.kill(job.hear("hub"), signal.SIGKILL)
    assert delivered(1) not in (job.hear("hub"), ranks[0].pid)
    (job.folder / "toy").rename(job.folder / "away")
    job.tell("part-2")
    job.wait(ranks)
    assert any("unsent to Toy" in line for line in job.warnings())
    (job.folder / "away").rename(job.folder / "toy")
    job.command("sync")
    run = job.sink("toy/run.jsonl")
    assert run.history("loss") == [(step, step + 0.5) for step in range(9)]
    assert run.history("ranks/loss/rank_1") == [(step, step + 1) for step in range(9)]
