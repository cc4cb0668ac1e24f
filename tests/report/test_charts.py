"""Which series share a chart in a tracker."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.journals import Journal
from trackmerge.model import keys
from trackmerge.model.records import PART_SHIFT, Key, Op, Scope
from trackmerge.probes import stat
from trackmerge.report.contents import RunContents

POWER = stat("gpu/power_watts")


def charts_of(journal):
    journal.close()
    contents = RunContents(windows=False)
    list(contents.read([journal.attempt]))
    charts = [
        SimpleNamespace(**chart._asdict(), series=tuple(map(keys.name_of, chart.lines)))
        for chart in contents.inventory.charts()
    ]
    assert all(re.search(chart.pattern, name) for chart in charts for name in chart.series)
    return {chart.title: chart for chart in charts}


def test_each_metric_has_one_chart_with_a_line_a_rank_in_its_section(tmp_path):
    journal = Journal(tmp_path, 16).log(Key("host/cpu_percent", Scope.NODE_SAMPLE), [[1, 2]])
    for key in (POWER, Key("time/forward_ms", Scope.DERIVED), "loss"):
        journal.log(key, np.ones((1, 16)))
    charts = charts_of(journal)
    assert [(chart.section, title) for title, chart in charts.items()] == [
        ("Training", "loss"),
        ("Time", "time/forward_ms"),
        ("GPU", "gpu/power_watts"),
        ("Host", "host/cpu_percent"),
    ]
    assert charts["loss"].series == tuple(f"ranks/loss/rank_{rank}" for rank in range(16))
    assert charts["host/cpu_percent"].series == ("host/cpu_percent/node_0", "host/cpu_percent/node_1")


@pytest.mark.parametrize(("ranks", "settings"), [(17, {}), (100, {}), (2, {"per_rank": ()})])
def test_many_ranks_or_no_rank_series_give_mean_min_and_max(tmp_path, ranks, settings):
    journal = Journal(tmp_path, ranks, **settings)
    for key in ("loss", Key("tokens", op=Op.SUM), POWER):
        journal.log(key, np.ones((1, ranks)))
    assert {title: chart.series for title, chart in charts_of(journal).items()} == {
        "loss (mean, min, max)": ("loss", "ranks/loss/min", "ranks/loss/max"),
        "tokens (min, max)": ("ranks/tokens/min", "ranks/tokens/max"),
        "gpu/power_watts (mean, min, max)": tuple(f"gpu/power_watts/{end}" for end in ("mean", "min", "max")),
    }


def test_keys_share_a_chart_only_if_their_number_is_the_rank_that_logged_them(tmp_path):
    journal = Journal(tmp_path, 3)
    for rank in range(3):
        for name in (f"util_{rank}", f"gpu{rank}/mem_{rank}", f"l1/norm_{rank:02}"):
            journal.log(name, [1], members=[rank])
        journal.log(f"layer_{rank}", [[1, 2, 3]]).log(f"class_{rank}", [1], members=[0])
    charts = charts_of(journal)
    assert charts["util_<rank>"].series == ("util_0", "util_1", "util_2")
    assert charts["gpu<rank>/mem_<rank>"].series == ("gpu0/mem_0", "gpu1/mem_1", "gpu2/mem_2")
    assert charts["l1/norm_<rank>"].series == ("l1/norm_00", "l1/norm_01", "l1/norm_02")
    assert len(charts) == 3 + 6


def test_one_process_charts_its_own_curve_and_each_of_its_gpus(tmp_path):
    journal = (
        Journal(tmp_path, 1).log("loss", [1]).log(POWER, [[1, 2]], members=[1 << PART_SHIFT, 2 << PART_SHIFT])
    )
    assert [chart.series for chart in charts_of(journal).values()] == [
        ("loss",),
        ("gpu/power_watts/rank_0_gpu_0", "gpu/power_watts/rank_0_gpu_1"),
    ]


def test_names_are_text_in_patterns_and_ours_make_way_for_the_users(tmp_path):
    journal = Journal(tmp_path, 2)
    for key in ("a.b (c|d)*", "time/step_ms", Key("time/step_ms", Scope.DERIVED)):
        journal.log(key, [[1, 2]])
    charts = charts_of(journal)
    assert not re.search(charts["a.b (c|d)*"].pattern, "ranks/axb c/rank_0")
    assert charts["time/step_ms"].series[0] == "ranks/time/step_ms/rank_0"
    assert charts["trackmerge/time/step_ms"].series[0] == "ranks/trackmerge/time/step_ms/rank_0"
