"""Views and links stay within what MLflow stores."""

import base64
import json
import uuid
import zlib
from types import SimpleNamespace

import pytest

from trackmerge.backends.mlflow import view as views
from trackmerge.backends.mlflow.backend import address_of
from trackmerge.backends.mlflow.view_state import Card, Location, describe, encode_view
from trackmerge.backends.mlflow.writer import MlflowWriter
from trackmerge.model.records import Chart, Key, Series, Statistic

WHERE = Location("0", "run"), {"ranks": "view"}


def chart(title, section="Training"):
    return Chart(
        title, section, False, tuple(Series(Key(title), Statistic.MEMBER, rank) for rank in range(4)), ""
    )


def card(title):
    return Card(title, "Training", False, ("run",), tuple(f"ranks/{title}/rank_{rank}" for rank in range(16)))


@pytest.fixture
def show(store):
    from mlflow import MlflowClient

    uri = store
    client = MlflowClient(uri)

    def show(charts, started=1):
        run = client.create_run("0", start_time=started).info.run_id
        link = views.MlflowView(MlflowWriter(address_of(run, uri), 1.0)).show(charts, [])
        assert link.command == f"mlflow ui --backend-store-uri {uri}"
        return {tag: value for tag, value in client.get_experiment("0").tags.items() if value}

    show.client = client
    return show


@pytest.mark.parametrize("limit", [20_000, 5_000])
def test_a_view_of_too_many_keys_is_cut_to_the_limit_and_keeps_every_section(show, monkeypatch, limit):
    monkeypatch.setattr("mlflow.__version__", "3.18.0")
    monkeypatch.setattr("mlflow.utils.validation.MAX_EXPERIMENT_TAG_VAL_LENGTH", limit)
    (value,) = show([*(chart(uuid.uuid4().hex) for _ in range(600)), chart("power", "GPU")]).values()
    assert limit * 0.8 < len(value) <= limit
    state = json.loads(zlib.decompress(base64.b64decode(json.loads(value)["state"].removeprefix("deflate;"))))
    titles = [card["displayName"] for card in state["compareRunCharts"]]
    assert titles[-1] == "power"
    assert f"{601 - len(titles)} more charts" in state["compareRunSections"][0]["name"]


@pytest.mark.parametrize("can_delete", [True, False])
def test_only_the_newest_views_are_kept_and_the_users_own_stay(show, monkeypatch, can_delete):
    monkeypatch.setattr(views, "KEPT_VIEWS", 2)
    if not can_delete:
        monkeypatch.delattr(type(show.client), "delete_experiment_tag", raising=False)
    show.client.set_experiment_tag("0", "mlflow.sharedViewState.mine", "{}")
    for started in (9, 10, 11, 3):
        tags = show([chart("loss")], started)
    assert sorted(tag.removeprefix("mlflow.sharedViewState.")[:13] for tag in tags) == [
        "mine",
        "trackmerge-11",
        "trackmerge-3-",
    ]


@pytest.mark.parametrize("length", [0, 30, 4_000, 4_990, 7_000])
def test_the_description_fits_and_never_loses_the_users_text(length):
    theirs, charts = "x" * length, [card(f"metric_{number}") for number in range(50)]
    text = describe(describe(theirs, *WHERE, charts[:1]), *WHERE, charts)
    assert text.startswith(theirs)
    assert len(text) <= (5_000 if length < 5_000 else 8_000)
    assert text.count("viewStateShareKey") == (length != 4_990)
    assert text == describe(text, *WHERE, charts)


def test_text_on_either_side_of_our_links_moves_in_front_of_them():
    links = describe("", *WHERE, [card("loss")])
    assert describe(f"{links}\n\nMine.", *WHERE, [card("loss")]) == f"Mine.\n\n{links}"
    assert describe(f"A\n\n{links}\nB", *WHERE, [card("loss")]) == f"A\n\nB\n\n{links}"


def test_an_old_ui_gets_plain_json():
    value = encode_view(SimpleNamespace(run_id="run"), [card("loss")] * 20, 5_000, (2, 14))
    assert len(value) <= 5_000
    assert json.loads(value)["compareRunCharts"][0]["selectedMetricKeys"][-1] == "ranks/loss/rank_15"
