"""torch's flight recorder: it is turned on where that is needed, and without it no healthy rank is blamed."""

import os
import subprocess
import sys

import pytest

import trackmerge
from tests.support import inside
from tests.support.findings import findings_in
from tests.timing import forked

OURS, NEWER = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"


@pytest.mark.parametrize(
    ("version", "given", "size"),
    [
        ("2.9.1+cu128", {}, "2000"),
        ("2.5.0", {"TRACKMERGE_DISABLED": "no"}, "2000"),
        ("2.10.0", {OURS: "0"}, "0"),
        ("2.10.0", {NEWER: "0"}, "None"),
        ("2.10.0", {"TRACKMERGE_DISABLED": "yes"}, "None"),
        ("2.13.0", {}, "None"),
        ("2.2.0", {}, "None"),
    ],
)
def test_importing_turns_it_on_only_where_torch_and_the_user_have_left_it(tmp_path, version, given, size):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch" / "version.py").write_text(f"__version__ = {version!r}")
    command = [sys.executable, "-c", f"import os, trackmerge; print(os.environ.get({OURS!r}))"]
    env = {name: value for name, value in os.environ.items() if name not in (OURS, NEWER)}
    assert subprocess.check_output(command, cwd=tmp_path, env=env | given, text=True).strip() == size


def pipeline(rank):
    """Two pipelines of two stages. The first stage of the second is late, so rank 3 waits for it before forward."""
    import torch

    from tests.cuda import cards, layouts

    dist, stage = layouts.join(), rank % 2
    model, inputs = layouts.Block(), torch.ones(2, layouts.WIDTH, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trackmerge.wrap(inside.FileSink) as tracker:
        tracker.describe(stage=stage)
        tracker.instrument(model, optimizer)
        for step in range(70):
            if stage:
                dist.recv(inputs, rank - 1)
            output = model(inputs)
            if rank == 2:
                cards.occupy(0.04)
            if not stage:
                dist.send(output.detach(), rank + 1)
            output.sum().backward()
            optimizer.step()
            dist.all_reduce(loss := torch.ones((), device="cuda"))
            tracker.log({"loss": loss.item()}, step)
    dist.destroy_process_group()


@pytest.mark.simulated
@pytest.mark.parametrize("env", [{}, {NEWER: 0}], ids=["on", "off"])
def test_a_stage_that_waits_to_receive_is_not_called_slow(job, env):
    forked.run(job, pipeline, 4, env=lambda rank: env)
    assert len(job.sink().values("time/step_ms")) > 60
    findings = findings_in(job.folder / ".trackmerge")
    assert [each.text for each in findings if each.kind == "input_bound" or set(each.ranks) - {2}] == []
