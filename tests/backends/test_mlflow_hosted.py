"""A real `mlflow server`, behind a proxy that plays a hosted service with its logins and limits."""

import json
import os

import pytest

import trackmerge
from tests.support import inside
from tests.support.journals import Journal
from tests.support.servers import FaultyProxy, start_mlflow_server
from trackmerge.backends.mlflow.backend import address_of


class Hosted(FaultyProxy):
    def __init__(self, url):
        self.login = None  # A header's name and value.
        self.most_names, self.reason = 10**6, "A run may have at most that many metric names."
        self.refusal, self.most_values = (400, "INVALID_PARAMETER_VALUE"), 1_000
        self.has_workspaces, self.workspaces = False, set()
        self.names, self.requests = set(), []
        super().__init__(url)

    def answer(self, method, path, headers, body):
        if "server-info" in path and self.has_workspaces:
            return 200, b'{"workspaces_enabled": true}'
        if self.login and (given := headers.get(self.login[0])) != self.login[1]:
            return 401, json.dumps(
                {"error_code": "UNAUTHENTICATED", "message": f"{given} has expired"}
            ).encode()
        if (
            names := {metric["key"] for metric in json.loads(body).get("metrics", [])}
            if "log-batch" in path
            else None
        ):
            self.requests.append(names)
            self.workspaces.add(headers.get("X-MLFLOW-WORKSPACE"))
            if len(json.loads(body)["metrics"]) > self.most_values:
                message = f"Too many rows in the batch. The limit is {self.most_values}."
                return 400, json.dumps({"error_code": "BAD_REQUEST", "message": message}).encode()
            if len(self.names | names) > self.most_names:
                status, code = self.refusal
                return status, json.dumps({"error_code": code, "message": self.reason}).encode()
            self.names |= names
        return super().answer(method, path.removeprefix("/user/a@example.org/proxy/5000"), headers, body)


@pytest.fixture(scope="module")
def server(shared_job):
    return start_mlflow_server(shared_job.with_mlflow())


@pytest.fixture
def hosted(server, job):
    with Hosted(server) as proxy:
        job.env |= {"MLFLOW_TRACKING_URI": proxy.url, "TRACKMERGE_FLUSH_INTERVAL": "100ms"}
        yield proxy


def read(job, shared_job):
    return next(run for run in shared_job.mlflow_runs() if run.id == job.hear("run"))


@pytest.mark.parametrize("kept_in", ["a variable", "a header provider"])
def test_the_hub_follows_a_token_that_is_renewed(job, shared_job, hosted, kept_in):
    def program(rank, kept_in):
        from mlflow.tracking.request_header import registry

        token = ["first-secret"]

        class Provider:
            def in_context(self):
                return kept_in == "a header provider"

            def request_headers(self):
                return {"Authorization": f"Bearer {token[0]}"}

        def renew(value):
            token[0] = value
            os.environ.update({"MLFLOW_TRACKING_TOKEN": value} if kept_in == "a variable" else {})

        registry._request_header_provider_registry.register(Provider)
        renew("first-secret")
        with trackmerge.wrap(inside.open_mlflow, sample_interval="off") as tracker:
            inside.tell("run", tracker.target.info.run_id)
            for step in range(8):
                if step == 4:
                    inside.hear("expired")
                    tracker.flush()
                    inside.hear("refused")
                    renew("second-secret")
                tracker.log({"loss": step}, step=step)

    hosted.login = ("Authorization", "Bearer first-secret")
    processes = job.start(program, kept_in=kept_in)
    inside.until(lambda: "loss" in hosted.names)
    hosted.login = ("Authorization", "Bearer second-secret")
    job.tell("expired")
    inside.until(job.warnings)
    job.tell("refused")
    job.wait(processes)
    run = read(job, shared_job)
    assert (run.history("loss"), run.info.status) == ([(step, step) for step in range(8)], "FINISHED")
    stored = b"".join(path.read_bytes() for path in job.journal().rglob("*") if path.is_file())
    assert b"-secret" not in stored and "-secret" not in job.output()


def late_keys(rank):
    sink = inside.FileSink()
    with trackmerge.wrap([inside.open_mlflow, sink], sample_interval=0.05) as tracker:
        if rank == 0:
            inside.tell("run", tracker.target[0].info.run_id)
        inside.until(lambda: len(sink.history("process/cpu_percent/rank_1")) > 20)
        for step in range(10):
            tracker.log({"loss": step}, step=step)
        inside.until(lambda: len(sink.history("process/cpu_percent/rank_1")) > 80)
        tracker.log({"val": 1}, step=9)


@pytest.mark.parametrize("says_why", [True, False])
def test_the_users_keys_come_first_under_a_limit_on_names(job, shared_job, hosted, says_why):
    hosted.most_names, hosted.reason = 50, hosted.reason if says_why else "No."
    job.env["MLFLOW_TRACKING_URI"] = url = f"{hosted.url}/user/a@example.org/proxy/5000"
    job.run(late_keys, 2)
    run = read(job, shared_job)
    assert run.history("loss") == [(step, step) for step in range(10)]
    assert run.values("val") == [1] or not says_why
    ours = {name for names in hosted.requests for name in names} - hosted.names - {"val"}
    assert ours and max(sum(name in names for names in hosted.requests) for name in ours) <= 2
    assert sum("refuses names" in line for line in job.warnings()) == 1
    assert json.loads((job.journal() / "1/manifest.json").read_text())["sinks"][0]["options"]["uri"] == url


def fifty_steps(rank, keys):
    with trackmerge.wrap(inside.open_mlflow, sample_interval=0.05, close_timeout=120) as tracker:
        if rank == 0:
            inside.tell("run", tracker.target.info.run_id)
        for step in range(50):
            tracker.log({"loss": step, **dict.fromkeys(map(str, range(keys)), 1)}, step=step)


@pytest.mark.parametrize(
    "refusal", [(400, "BAD_REQUEST"), (400, "RESOURCE_EXHAUSTED"), (429, "RESOURCE_EXHAUSTED")]
)
def test_a_quota_of_names_never_blocks_the_users_curves_whatever_its_code(job, shared_job, hosted, refusal):
    hosted.most_names, hosted.refusal, hosted.reason = 5, refusal, "The quota for this run has been reached."
    job.run(fifty_steps, 2, keys=0)
    assert read(job, shared_job).history("loss") == [(step, step) for step in range(50)]
    assert not any("unsent" in line for line in job.warnings())


def test_a_limit_on_a_batch_is_not_taken_for_one_on_names(job, shared_job, hosted):
    hosted.most_values = 250
    job.run(fifty_steps, 2, keys=5)
    run = read(job, shared_job)
    assert run.values("loss") == run.values("ranks/loss/rank_1") == list(range(50))
    assert job.warnings() == []


def test_sync_writes_to_the_jobs_workspace_and_links_there(job, shared_job, server, hosted, monkeypatch):
    from mlflow import MlflowClient

    pytest.importorskip("mlflow.utils.workspace_context", reason="this MLflow has no workspaces")
    run = MlflowClient(server).create_run("0").info.run_id
    hosted.has_workspaces = True
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team-a")
    Journal(job.folder / "run", 2, sinks=[address_of(run, hosted.url)]).log("loss", [[1, 3]]).close()
    monkeypatch.delenv("MLFLOW_WORKSPACE")
    job.command("sync", "run")
    assert hosted.workspaces == {"team-a"}
    assert job.command("view", "run")[1].strip().endswith("&workspace=team-a")
