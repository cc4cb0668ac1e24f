"""One real job of three ranks logs to a real `mlflow server`, and a browser follows its links."""

import re
import time

import numpy as np
import pytest

import trackmerge
from tests.support import inside, servers
from tests.support.browser import new_page
from tests.support.journals import Journal
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.view import ui_version
from trackmerge.model.findings import Finding
from trackmerge.model.records import Key, Scope
from trackmerge.report.inventory import COLOURS

ODD_NAME = "a](#/elsewhere) <b>*c*"


def program(rank, odd_name):
    def open_run():
        import mlflow

        return mlflow.start_run(description="My own [notes](#/notes).")

    with trackmerge.wrap(
        open_run, flush_interval="200ms", sample_interval="200ms", close_timeout=120
    ) as tracker:
        for step in range(20):
            tracker.log({"train/loss": rank + 1 / (step + 1), odd_name: rank}, step=step)
        tracker.flush()
        inside.hear("the view was seen")
        tracker.log({f"util_{rank}": rank}, step=0)
        tracker.log({f"util_{rank}": rank}, step=1)


@pytest.fixture(scope="module")
def ran(shared_job):
    job = shared_job.with_mlflow()
    job.url = servers.start_mlflow_server(job)
    ranks = job.start(program, 3, env={"MLFLOW_TRACKING_URI": job.url}, odd_name=ODD_NAME)
    job.link = inside.until(lambda: re.search(r"charts are at (\S+)\n", job.output()), 150, "the link")[1]
    job.tell("the view was seen")
    job.wait(ranks)
    job.said = job.messages()
    job.run_page = f"{job.url}/#/experiments/0/runs/{job.mlflow().id}"
    return job


@pytest.fixture(scope="module")
def page(browser):
    return new_page(browser, 1600, 2400)  # MLflow draws only the cards that are in sight.


def distinct_lines(chart):
    """MLflow draws each line twice, plain and smoothed. Lines of one run differ in their dashes."""
    paths = chart.locator(".scatterlayer .trace .js-line")
    paths.first.wait_for(state="attached")
    return len(set(paths.evaluate_all("(paths) => paths.map((path) => path.style.strokeDasharray)")))


def is_on_top(element):
    return element.evaluate(
        """(node) => {
          const { x, y, width, height } = node.getBoundingClientRect();
          return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def lines_of(page, title):
    cards = page.get_by_test_id("experiment-view-compare-runs-card")
    chart = cards.filter(has=page.get_by_text(title, exact=True))
    return distinct_lines(chart)


def test_the_job_prints_the_link_once_and_ends_with_the_report(ran):
    link, report = ran.said
    assert link == f"trackmerge: the MLflow charts are at {ran.link}"
    assert report == f"trackmerge: the report is in {ran.journal()}/report.html"


def test_the_view_is_written_for_the_servers_release(ran, monkeypatch):
    served = ui_version("a local store")
    monkeypatch.setattr("mlflow.__version__", "1.2.3")
    assert (ui_version(ran.url), ui_version("a local store")) == (served, (1, 2))


def test_the_link_opens_one_chart_with_three_lines(page, ran):
    page.goto(ran.link)
    assert lines_of(page, "train/loss") == 3
    assert lines_of(page, ODD_NAME) == 3
    assert lines_of(page, "util_<rank>") == 3, "keys that came after the link was printed join the view"
    assert lines_of(page, "host/cpu_percent") == 1


def test_the_description_shows_the_users_text_and_then_our_links(page, ran):
    page.goto(ran.run_page)
    first = page.get_by_role("link", name="Charts of all ranks")
    description = first.locator("xpath=ancestor::div[1]")
    first.wait_for()
    links = description.get_by_role("link").all_inner_texts()
    assert links[:2] == ["notes", "Charts of all ranks"]
    assert is_on_top(page.get_by_role("link", name="notes", exact=True)), "it must not be behind Show more"
    assert ODD_NAME in links
    assert "trackmerge" not in description.inner_text()
    assert ran.link.endswith(first.get_attribute("href"))
    page.goto(f"{ran.url}/{description.get_by_role('link', name='train/loss').get_attribute('href')}")
    inside.until(lambda: distinct_lines(page) == 3, what="three lines on the metric page")


def four_ranks(rank):
    def open_run():
        import mlflow

        mlflow.set_experiment("children")
        return mlflow.start_run(run_name="four ranks")

    with trackmerge.wrap(open_run, layout="runs", sample_interval="200ms", close_timeout=120) as tracker:
        for step in range(20):
            tracker.log({"accuracy": step, "train/loss": rank + 1 / (step + 1)}, step=step)
            time.sleep(0.05)


def colours_of(chart):
    paths = chart.locator(".scatterlayer .trace .js-line")
    paths.first.wait_for(state="attached")
    return set(paths.evaluate_all("(paths) => paths.map((path) => path.style.stroke)"))


def test_in_the_runs_layout_each_rank_has_a_colour_and_a_name_and_the_loss_comes_first(
    browser, ran, stand_in
):
    ranks = ran.start(four_ranks, 4, env={**stand_in, "MLFLOW_TRACKING_URI": ran.url})
    ran.wait(ranks)
    page = new_page(browser)
    page.goto(re.search(r"charts are at (\S+)\n", ranks[0].log.read_text())[1])
    cards = page.get_by_test_id("experiment-view-compare-runs-card")
    assert "train/loss" in cards.first.inner_text()
    colours_of(cards.first)
    box = cards.first.bounding_box()
    assert box["y"] + box["height"] < page.viewport_size["height"]
    page.set_viewport_size({"width": 1600, "height": 4000})
    expected = {"rgb({}, {}, {})".format(*bytes.fromhex(colour[1:])) for colour in COLOURS[:4]}
    for title in ("train/loss", "gpu/utilization_percent"):
        chart = cards.filter(has=page.get_by_text(title, exact=True))
        assert colours_of(chart) == expected
        assert re.findall(r"rank \d", chart.inner_text()) == [f"rank {rank}" for rank in range(4)]
    page.close()


def test_the_report_opens_in_the_artifacts_tab(page, ran):
    page.goto(ran.run_page)
    page.goto(f"{ran.url}/{page.get_by_role('link', name='Report', exact=True).get_attribute('href')}")
    report = page.frame_locator("iframe.mlflow-html-iframe")
    chart = report.locator(".card", has_text="train/loss")
    chart.locator("canvas").first.wait_for()
    assert chart.locator(".legend button").all_inner_texts() == ["rank 0", "rank 1", "rank 2", "mean"]
    assert report.locator("#ranks td:last-child").all_text_contents() == ["closed"] * 3


def synced(job, layout, ranks):
    """The link of a finished job whose rank r has a loss near r, and which has crashed."""
    from mlflow import MlflowClient

    run = MlflowClient(job.url).create_run("0", run_name=f"{layout}-{ranks}").info.run_id
    address = address_of(run, job.url)
    address.layout = layout
    journal = Journal(job.folder / run, ranks, sinks=[address])
    journal.log("loss", np.arange(ranks) + 1 / np.arange(1, 21)[:, None])
    journal.log(Key("host/cpu_percent", Scope.NODE_SAMPLE), range(20))
    journal.find(Finding("crash", 1, 1.0, 0, "Rank 1 failed", "rank 1 raised first.")).close()
    job.command("sync", run)
    return run, re.search(r"charts are at (\S+)", job.command("view", run)[1])[1]


def legend_of(chart):
    """Each entry's text, and whether it is in sight."""
    distinct_lines(chart)
    return chart.locator("div:has(> svg > path[d^='M0,'])").evaluate_all(
        """(entries) => entries.map((entry) => [
          entry.innerText,
          entry.getBoundingClientRect().bottom <= entry.parentNode.getBoundingClientRect().bottom + 1,
        ])"""
    )


def card_named(page, title):
    return page.get_by_test_id("experiment-view-compare-runs-card").filter(
        has=page.get_by_text(title, exact=True)
    )


def test_eight_ranks_are_two_charts_on_one_scale_whose_lines_differ_and_are_all_in_the_legend(browser, ran):
    page, scales = new_page(browser, 1440, 2000), []
    page.goto(synced(ran, "keys", 8)[1])
    for part in range(2):
        chart = card_named(page, f"loss ({part + 1} of 2)")
        assert distinct_lines(chart) == 4
        assert legend_of(chart) == [[f"keys-8 (ranks/loss/rank_{4 * part + n})", True] for n in range(4)]
        scales.append(chart.locator(".ytick").all_text_contents())
    assert scales[0] == scales[1] and {"0", "8"} <= set(scales[0])
    page.close()


def test_a_charts_link_in_the_description_survives_a_reload(page, ran):
    page.goto(ran.run_page)
    page.goto(f"{ran.url}/{page.get_by_role('link', name='train/loss').first.get_attribute('href')}")
    distinct_lines(page)
    page.reload()
    inside.until(lambda: distinct_lines(page) == 3, what="three lines on the metric page")


def test_in_dark_mode_twelve_ranks_are_legible_and_in_order_and_the_legend_has_only_what_is_drawn(
    browser, ran
):
    page = new_page(browser, color_scheme="dark")
    page.goto(synced(ran, "runs", 12)[1])
    chart = card_named(page, "loss")
    assert [text for text, _ in legend_of(chart)] == [f"rank {rank} of runs-12 (loss)" for rank in range(12)]
    colours = colours_of(chart)
    page.goto("about:blank")
    page.goto(synced(ran, "beside", 20)[1])
    chart = card_named(page, "loss (mean, min, max)")
    assert len(legend_of(chart)) == distinct_lines(chart) == 3
    for colour in colours | colours_of(chart):
        assert max(map(int, re.findall(r"\d+", colour))) > 110
    page.close()


def test_the_users_run_page_has_the_link_and_the_finding_of_an_unedited_job(page, ran):
    run, _ = synced(ran, "beside", 2)
    page.goto(f"{ran.url}/#/experiments/0/runs/{run}")
    page.get_by_role("link", name="Charts of the whole job").wait_for()
    assert page.get_by_role("link", name="Charts of all ranks").is_visible()
    assert page.get_by_text("Rank 1 failed").first.is_visible()
