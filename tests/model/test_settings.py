import datetime
import logging
from pathlib import Path

import msgspec
import pytest

import trackmerge
from trackmerge import Settings, settings
from trackmerge.model.config import Config

TYPED = {
    "FLUSH_INTERVAL": [
        *((text, 0.5) for text in ("0.5", ".5s", "500ms", "500 MS", " 0.5 ", '"0.5"', "'500ms'\r", "5e-1")),
        *((text, 120) for text in ("2m", "2min", "2 minutes", "120.", "1m60s", "\ufeff2M\r\n")),
        *((text, 5) for text in ("", " ", '""', "\r")),
    ],
    "SAMPLE_INTERVAL": [("50ms", 0.05), ("off", None), ("OFF\r", None), ("none", None), ("", 1)],
    "DISABLED": [
        *((text, True) for text in ("yes", "On", "1", " TRUE\r", "'y'")),
        ("No", False),
        ("", False),
    ],
    "PER_RANK": [
        ("a/*, b ,", ("a/*", "b")),
        ('"a", "b"', ("a", "b")),
        ("'a,b'\r", ("a", "b")),
        ("None", ()),
        ("[ab]*", ("[ab]*",)),
        ("[ab]*, x[12]", ("[ab]*", "x[12]")),
        ('["a/*", "x[12]"]', ("a/*", "x[12]")),
        ("[a, b]", ("a", "b")),
        ("train/* gpu/*", ("train/*", "gpu/*")),
        ("val/top 5", ("val/top 5",)),
        ("", ("*",)),
    ],
    "MAX_VALUES_PER_MINUTE": [("30_000", 30_000), (" 100\r", 100), ("1e5", 100_000), ("10.0", 10)],
    "MAX_JOURNAL_SIZE": [("500MB", 5e8), ("2 GiB", 2**31), ("1.5g", 1.5e9), ("4096", 4096)],
    "LAYOUT": [
        *(
            (text, "runs")
            for text in (
                "runs",
                "RUNS",
                " Runs\r",
                '"runs"',
                "\ufeff'runs'\r\n",
                "\u201cruns\u201d",
                "runs\xa0",
            )
        ),
        *((text, "keys") for text in ("Keys", "", '""')),
    ],
    "DIR": [('"/data/my runs"\r', Path("/data/my runs"))],
}
REFUSED = {
    "FLUSH_INTERVAL": [
        "fast",
        "1,5",
        "0",
        "-1",
        "nan",
        "inf",
        "5 s s",
        "1:30",
        "1m30",
        "1e999",
        "off",
        "1 5",
    ],
    "SAMPLE_INTERVAL": ["10ms", "0", "on"],
    "EVERY_N_STEPS": ["0", "1.5", "1,000", "1.000", "ten"],
    "MAX_RANK_SERIES": ["-1"],
    "PER_RANK": ["none, loss", ","],
    "DISABLED": ["maybe", "2"],
    "LAYOUT": ["run", "children", "keys,runs", "1", "off"],
    "HUB_PORT": ["70000", "http"],
    "HUB_HOST": ["two words"],
    "MAX_JOURNAL_SIZE": ["big", "10"],
}


@pytest.mark.parametrize(("name", "text", "meaning"), [(n, *pair) for n in TYPED for pair in TYPED[n]])
def test_a_value_means_the_obvious_thing(monkeypatch, name, text, meaning):
    monkeypatch.setenv(f"TRACKMERGE_{name}", text)
    assert getattr(Settings(), name.lower()) == meaning


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in REFUSED for text in REFUSED[name]])
def test_a_bad_value_fails_in_wrap_and_says_what_is_accepted(monkeypatch, name, text):
    monkeypatch.setenv(f"TRACKMERGE_{name}", text)
    with pytest.raises(ValueError, match="Give ") as raised:
        trackmerge.wrap()
    assert f"TRACKMERGE_{name}={text!r}" in str(raised.value)


def test_a_keyword_beats_the_variable(monkeypatch):
    monkeypatch.setenv("TRACKMERGE_FLUSH_INTERVAL", "nonsense")
    monkeypatch.setenv("TRACKMERGE_EVERY_N_STEPS", "3")
    chosen = Settings(flush_interval=datetime.timedelta(seconds=2), per_rank=["a"], sample_interval=None)
    assert (chosen.flush_interval, chosen.every_n_steps) == (2, 3)
    assert (chosen.per_rank, chosen.sample_interval) == (("a",), None)


def test_a_misspelt_name_gets_a_suggestion(monkeypatch, caplog):
    with pytest.raises(TypeError, match="Did you mean flush_interval"):
        trackmerge.wrap(flush_intervall=1)
    monkeypatch.setenv("TRACKMERGE_SAMPEL_INTERVAL", "1")
    with caplog.at_level(logging.WARNING):
        Settings(), Settings()
    assert caplog.text.count("Did you mean TRACKMERGE_SAMPLE_INTERVAL?") == 1


@pytest.mark.parametrize(
    ("typed", "hours"),
    [("2d", 48), ("1 day", 24), ("'3 Days'\r", 72), ("1w", 168), ("2 weeks", 336), ("1d12h", 36)],
)
def test_a_duration_may_be_in_days_and_weeks(typed, hours):
    assert settings.seconds(typed) == hours * 3600


def test_a_bad_duration_says_what_is_accepted():
    with pytest.raises(ValueError, match="'1 month' is not a duration such as"):
        settings.seconds("1 month")


def test_checked_and_unchecked_defaults_agree():
    assert msgspec.structs.asdict(settings.load({})) == msgspec.structs.asdict(Config())


@pytest.mark.parametrize(
    "typed", ["stall,heavy_stage", " Stalls, heavy-stage ", "'stall heavy_stage'", "stall;heavy_stage,"]
)
def test_checks_are_turned_off_as_people_type_them(monkeypatch, typed):
    monkeypatch.setenv("TRACKMERGE_DISABLED_CHECKS", typed)
    assert trackmerge.Settings().disabled_checks == ("stall", "heavy_stage")


def test_an_unknown_check_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"straggler.*traceback"):
        trackmerge.Settings(disabled_checks="stragler")
