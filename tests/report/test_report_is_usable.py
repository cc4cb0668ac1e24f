"""Finding things in the report, with a mouse, a keyboard and a finger."""

import numpy as np
import pytest

from tests.support.journals import Journal
from tests.support.report_page import Chart, exported, said
from trackmerge.model.manifest import Address

LONG = "validation/a_dataset_with_a_very_long_name/a_subset_with_another/perplexity_of_the_"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """1,024 ranks and 40 metrics. Rank 777 is high on the 32nd."""
    sink = Address("object", "A sink", name="<my> run")
    journal = Journal(tmp_path_factory.mktemp("large"), 1024, sinks=[sink], max_rank_series=0)
    values = 1000 + np.arange(21)[:, None] + np.arange(1024) / 1024
    for number in range(2, 40):
        journal.log(f"metric_{number}", values + 1000 * (np.arange(1024) == 777) * (number == 31))
    return journal.log("val/loss", values).log("train/loss", values).close()


def in_sight(locator):
    box = locator.bounding_box()
    return 0 <= box["y"] <= locator.page.viewport_size["height"] - box["height"]


def titles(page):
    return page.locator(".card:visible h3").all_inner_texts()


def test_the_odd_rank_is_listed_at_the_top_and_its_link_leads_to_its_chart(show, large):
    page = show(large)
    assert page.title() == page.inner_text("h1") == "<my> run"
    assert titles(page)[:2] == ["train/loss", "val/loss"] and titles(page)[31] == "metric_31"
    row = page.locator("#odd .row")
    assert row.inner_text() == "rank 777 on node97\nmetric_31 is high" and in_sight(row)
    page.fill("#filter", "loss")
    row.get_by_role("link").click()
    heading = page.get_by_role("heading", name="metric_31", exact=True)
    assert in_sight(heading) and in_sight(page.locator("#filter")) and page.input_value("#pinned") == "777"
    assert heading.bounding_box()["y"] > sum(
        page.locator("nav").bounding_box()[part] for part in ("y", "height")
    )
    tip = Chart(page, "metric_31").hover(10, 777.5 / 1024, heat=True)
    assert tip[0] == "metric_31"
    assert said(tip, "rank 777 on node97") == pytest.approx([exported(large, "metric_31", 777)[10]], rel=1e-5)


def test_the_highlight_takes_ranges_and_the_filter_takes_spaces_and_both_say_when_nothing_matches(
    show, large
):
    page = show(large)
    chart = Chart(page, "train/loss")
    for text in ("776-783", " 776 \u2013 783,", "r776-r783", "783-776", "776 to 779; 780..783"):
        page.fill("#pinned", text)
        assert chart.legend[:-2] == [f"rank {rank}" for rank in range(776, 784)]
    true = exported(large, "train/loss", 780)
    assert said(chart.hover(10), "rank 780 on node97") == pytest.approx([true[10]], rel=1e-5)
    for text in ("5000", "all"):
        page.fill("#pinned", text)
        assert page.inner_text("#no-rank").startswith("The ranks are 0 to 1023.")
    for text in ("loss ", " LOSS", "*/loss", '"loss"'):
        page.fill("#filter", text)
        assert titles(page) == ["train/loss", "val/loss"] and page.locator("#no-metric").is_hidden()
    page.fill("#filter", "lsos")
    assert titles(page) == [] and page.inner_text("#no-metric") == "No metric matches \u201clsos\u201d."


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    journal = Journal(tmp_path_factory.mktemp("small"), 4, host="gpu-node-in-the-second-rack-{}")
    values = np.arange(4) + 1000.0 * np.arange(101)[:, None]
    return journal.log("loss", values).log(f"{LONG}first", values).log(f"{LONG}second", values).close()


@pytest.mark.parametrize("pause", [0, 400])
def test_a_drag_zooms_a_click_highlights_and_a_double_click_only_resets(show, small, pause):
    page = show(small)
    chart, mouse = Chart(page, "loss"), page.mouse
    mouse.move(*chart.spot(50, heat=True))
    mouse.down()
    mouse.move(*chart.spot(75, heat=True), steps=3)
    mouse.up()
    shown = "plots.map(({ scales }) => [scales.x.min, scales.x.max])"
    assert chart.get(shown) == [pytest.approx([50, 75], abs=1)] * 2
    mouse.click(*chart.spot(60, 0.1, heat=True))
    page.wait_for_timeout(pause)
    mouse.down(click_count=2)
    mouse.up(click_count=2)
    assert chart.get(shown) == [[0, 100]] * 2
    mouse.click(*chart.spot(60, 0.6, heat=True))
    page.locator("tr.pinned[data-rank='2']").wait_for(state="attached")
    assert page.input_value("#pinned") == "2"


def test_a_keyboard_reads_zooms_hides_and_highlights(show, small):
    page = show(small)
    chart = Chart(page, "loss")
    page.focus("#colouring")
    for key in ("Tab", "Home", "Shift+ArrowRight", "ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert said(chart.tip(), "rank 1 on gpu-node-in-the-second-rack-0") == [exported(small, "loss", 1)[11]]
    page.keyboard.press("Enter")
    page.keyboard.press("+")
    assert (page.input_value("#pinned"), chart.get("view")) == ("1", [0, 50])
    page.keyboard.press("0")
    page.keyboard.press("Escape")
    assert (chart.get("view"), chart.tip()) == ([0, 100], [])
    for key in ("Tab", "Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert chart.get("lineChart.lines.map((line) => line.label)") == ["rank 2", "rank 3", "mean"]


def test_a_phone_zooms_shows_whole_names_and_lets_go_of_the_tooltip(show, small):
    page = show(small, width=390, height=800, has_touch=True, is_mobile=True)
    chart, screen = Chart(page, f"{LONG}second"), page.context.new_cdp_session(page)
    fits = "(node) => node.scrollWidth <= node.clientWidth"
    assert page.locator("html").evaluate(fits) and chart.node.locator("h3").evaluate(fits)
    assert page.evaluate("innerWidth") == 390 and in_sight(page.locator("#filter"))

    spots = [dict(zip("xy", chart.spot(step), strict=True)) for step in (20, 30, 40, 60)]
    for kind, points in (("Start", spots[:1]), *(("Move", [spot]) for spot in spots[1:]), ("End", [])):
        screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    assert chart.get("view") == pytest.approx([20, 60], abs=1)
    page.touchscreen.tap(*chart.spot(40))
    assert said(chart.tip(), "rank 2 on gpu-node-in-the-second-rack-0") == [
        exported(small, f"{LONG}second", 2)[40]
    ]
    box = page.locator("#tip").bounding_box()
    assert 0 <= box["x"] <= 390 - box["width"]
    chart.node.get_by_role("button", name="reset zoom").tap()
    assert (chart.get("view"), chart.tip()) == ([0, 100], [])
    page.touchscreen.tap(*chart.spot(40))
    assert chart.tip()
    page.evaluate("scrollBy(0, -50)")
    page.locator("#tip").wait_for(state="hidden")
    page.locator("#ranks").scroll_into_view_if_needed()
    assert page.locator("#ranks tbody tr").first.bounding_box()["height"] < 30, "no word is broken"
