"""Scripts that know nothing of trackmerge, on two ranks. Their summaries say where the time went, and in which code."""

import inspect
import time

import pytest

from tests.auto.launching import RUN
from tests.integrations.starting import FORK
from tests.support import inside
from tests.support.commands import command, summary
from tests.support.jobs import Job


def get_batch(seconds):
    time.sleep(seconds)


def program(rank, steps, batch=0.0, save=0.0, savers=2, validate=0.0, encode=0.0, opening=0.0):
    import copy

    import torch

    class Net(torch.nn.Linear):
        def forward(self, inputs):
            time.sleep(0.05 if self.training else validate / 4)
            return super().forward(inputs).mean()

    class Encoder(torch.nn.Linear):
        def forward(self, inputs):
            time.sleep(encode)
            return super().forward(inputs)

    class Large:
        def __reduce__(self):
            time.sleep(save)
            return int, ()

    inside.group()
    model, encoder = torch.nn.parallel.DistributedDataParallel(Net(2, 2)), Encoder(2, 2).eval()
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(2)
    time.sleep(opening * (rank == 0))
    for step in range(steps):
        with torch.no_grad():
            features = encoder(inputs)
        loss = model(features)
        get_batch(batch)
        loss.backward()
        optimizer.step()
        if step % 10 == 5 and save and rank < savers:
            torch.save(Large(), f"saved-{rank}")
        if step % 10 == 5 and validate:
            other = copy.deepcopy(model.module).eval()
            with torch.no_grad():
                for _ in range(4):
                    other(inputs)
    inside.leave_group()


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    """Runs the script once for each set of options."""
    jobs = {}

    def run(steps=31, **options):
        if (key := tuple(options.items())) not in jobs:
            job = jobs[key] = Job(tmp_path_factory.mktemp("unedited"), None)
            script = job.script(program, beside=[get_batch], steps=steps, **options)
            job.wait([job.spawn([*RUN, "--", *FORK, "torch._dynamo", script])])
        return jobs[key].journal()

    yield run
    for job in jobs.values():
        job.clean_up()


def close_to(seconds):
    return pytest.approx(seconds, rel=0.1, abs=0.5)


def test_a_function_between_forward_and_backward_is_named_with_its_file_and_line(journal):
    found = summary(run := journal(batch=0.2))
    lines = (run.parents[1] / "program_script.py").read_text().splitlines()
    line = lines.index(inspect.getsource(get_batch).splitlines()[0]) + 1
    place = {"function": "get_batch", "file": "program_script.py", "line": line, "part": "other"}
    assert found["code"][0] == place | {"seconds": close_to(6)}
    assert found["step_ms"]["forward"] == pytest.approx(50, abs=15)
    assert [finding["kind"] for finding in found["findings"]] == ["host_bound"]
    assert f"get_batch (program_script.py:{line})" in found["findings"][0]["text"]
    assert f"get_batch (program_script.py:{line})" in (run / "report.html").read_text()
    records_gloo = inside.records_gloo()
    assert found["unseen"] == (["data"] if records_gloo else ["data", "waiting"])
    assert ["data", "not", "seen"] in [each.split() for each in command("summary", run).splitlines()]


def test_the_slower_job_has_the_lower_goodput_and_the_comparison_names_its_function(journal):
    slow, quick = journal(batch=0.2), journal(encode=0.1)
    assert summary(slow)["goodput"] < summary(quick)["goodput"] / 2
    assert "get_batch" in command("summary", slow, "--against", quick).splitlines()[0]


def test_a_frozen_encoder_is_compute(journal):
    seconds = summary(journal(encode=0.1))["seconds"]
    assert (seconds["other"], seconds["evaluation"]) == (close_to(0), close_to(0))
    assert seconds["compute"] > 30 * 0.14


@pytest.mark.parametrize("savers", [1, 2])
def test_saving_is_checkpoint_time_for_the_whole_job(journal, savers):
    found = summary(journal(save=1.5, savers=savers))
    assert found["seconds"]["checkpoint"] == close_to(4.5)
    assert (found["seconds"]["data"], found["seconds"]["waiting"], found["findings"]) == (0, close_to(0), [])
    assert found["step_ms"]["step"] < 100


def test_validation_on_a_copy_is_evaluation_and_a_late_start_is_startup(journal):
    found = summary(journal(validate=1.5, opening=3))
    assert found["seconds"]["evaluation"] == close_to(4.5)
    assert found["seconds"]["startup"] > 3
    assert found["step_ms"]["step"] < 100
