"""The W&B view, against wandb-workspaces' own models and a stand-in for the server."""

import json
import os
import re

import pytest

import trackmerge
from tests.support import inside
from tests.support.journals import Journal
from tests.support.wandb_servers import ViewServer
from trackmerge.model.manifest import Address
from trackmerge.model.run_calls import Order


@pytest.fixture
def server():
    with ViewServer() as started:
        yield started


def program(rank, name):
    os.makedirs("elsewhere", exist_ok=True)  # The hub must find the run's own folder.
    with trackmerge.wrap(lambda: inside.open_wandb(dir="elsewhere"), close_timeout=120) as tracker:
        for step in range(3):
            tracker.log({"loss": rank, name: 1, f"util_{rank}": rank}, step=step)
        if rank == 0:
            tracker.target.finish()


def hidden(run):
    return {record.metric.name for record in run.records if record.metric.options.hidden}


def test_runs_share_one_view_and_hide_single_rank_keys_only_where_it_exists(job, server):
    pytest.importorskip("wandb_workspaces")
    job.run(program, 2, env=server.env, name="a.b")
    (link,) = [line for line in job.messages() if "report is in" not in line]
    assert link == f"trackmerge: the W&B charts are at {server.url}/team/tests?nw=trackmerge0"
    logged = server.run().keys
    found = {
        config.chart_title: (
            section,
            config.x_axis,
            sorted(filter(re.compile(config.metric_regex).search, logged)),
        )
        for section, config in server.panels()
    }
    assert found["a.b"] == ("Training", "_step", ["ranks/a.b/rank_0", "ranks/a.b/rank_1"])
    assert found["util_<rank>"] == ("Training", "_step", ["util_0", "util_1"])
    assert found["process/memory_gib"][:2] == ("Host", "trackmerge/seconds")
    assert server.uploads["trackmerge/report.html"].startswith(b"<!doctype html>")
    assert any(name.startswith("media/html/") for name in server.uploads)
    single = {key for key in logged if re.fullmatch(r"ranks/.*/rank_\d", key)}
    assert hidden(job.wandb()) == single | {"trackmerge/step", "trackmerge/seconds"}

    (job.folder / "elsewhere").rename(job.folder.with_name(job.folder.name + "-online"))
    job.run(program, 2, name="later")
    assert hidden(job.wandb()) == {"trackmerge/step", "trackmerge/seconds"}
    (copy,) = job.folder.glob("elsewhere/wandb/offline-*/files/trackmerge/report.html")
    assert '"title":"later"' in copy.read_text()
    assert "trackmerge view" in job.messages()[-1]

    assert "?nw=trackmerge0" in job.command("view", env=server.env)[1]
    titles = [config.chart_title for _, config in server.panels()]
    assert [titles.count(title) for title in ("loss", "a.b", "later")] == [1, 1, 1]


def test_a_panel_shows_few_runs_and_what_people_have_changed_stays(job, server):
    pytest.importorskip("wandb_workspaces")
    for name in ("first", "second"):
        address = Address(
            "wandb", "W&B", name, {"axis": "trackmerge/step", "project": "tests", "entity": "team"}
        )
        journal = Journal(job.folder / name, 2, sinks=[address])
        for key in ("loss", "edited", "deleted", name):
            journal.log(key, [[1, 2]])
        journal.close()
    job.command("view", "first", env=server.env)
    assert [config.limit for _, config in server.panels()] == [1] * 4
    view = server.views["nw-trackmerge0-v"]
    spec = json.loads(view["spec"])
    spec["section"]["workspaceSettings"] = {"linePlot": {"maxRuns": 7}}
    (section,) = spec["section"]["panelBankConfig"]["sections"]
    panels = {panel["config"]["chartTitle"]: panel for panel in section["panels"]}
    section["panels"].remove(panels["deleted"])
    panels["edited"]["config"] |= {"xAxis": "_runtime", "limit": 5, "ofALaterRelease": [1]}
    section["name"], view["displayName"] = "Mine", "Our view"
    view["spec"] = json.dumps(spec)

    job.command("view", "second", env=server.env)
    view = server.views["nw-trackmerge0-v"]
    after = json.loads(view["spec"])
    added = after["section"]["panelBankConfig"]["sections"][0]["panels"].pop()
    assert added["config"]["chartTitle"] == "second"
    assert (after["section"], view["displayName"]) == (spec["section"], "Our view")


def test_without_wandb_workspaces_there_is_one_line_and_nothing_is_hidden(job, server):
    (broken := job.folder / "broken").mkdir()  # The hub prefers installed packages to the working folder.
    (broken / "wandb_workspaces.py").write_text("raise ImportError")
    path = f"{broken}:{job.env['PYTHONPATH']}"
    job.run(program, 2, env={**server.env, "PYTHONPATH": path}, name="aux")
    (said,) = job.warnings()
    assert "pip install -U wandb wandb-workspaces" in said
    assert not any(name.startswith("ranks/") for name in hidden(job.wandb()))
    assert server.run().values("loss") == [0.5] * 3
    assert "trackmerge/report.html" in server.uploads


def test_a_panel_asks_for_all_of_sixteen_ranks_each_in_its_colour_against_wandbs_own_step(job, server):
    pytest.importorskip("wandb_workspaces")
    options = {"axis": "trackmerge/step", "project": "tests", "entity": "team"}
    address = Address("wandb", "W&B", "run", options, order=Order())
    Journal(job.folder / "run", 16, sinks=[address]).log("loss", [range(16)]).close()
    job.command("view", "run", env=server.env)
    (section,) = json.loads(server.views["nw-trackmerge0-v"]["spec"])["section"]["panelBankConfig"][
        "sections"
    ]
    (config,) = [panel["config"] for panel in section["panels"]]
    assert all(re.search(config["metricRegex"], f"ranks/loss/rank_{rank}") for rank in range(16))
    assert config["metricRegexMaxNumMatches"] >= 16 and config["colorEachMetricDifferently"]
    assert config["xAxis"] == "_step"
