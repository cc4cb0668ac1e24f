"""Settings, read from keywords and `TRACKMERGE_*` variables in the forms in which people type them."""

from __future__ import annotations

import datetime
import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from trackmerge.model.config import Config, Layout
from trackmerge.model.notices import Once

PREFIX = "TRACKMERGE_"
_DEFAULT = Config()
_NUMBER = r"\+?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
_OFF = {"off", "none", "no", "false", "never", "disabled"}
CHECKS = (
    *("straggler", "imbalance", "heavy_stage", "input_bound", "stall", "crash", "divergence", "lost"),
    *("nonfinite", "traceback", "waiting"),
)
_A_YEAR = 365 * 86400
_DURATION = "a duration such as 5s, 500ms or 2min, where a bare number is seconds"
_SWITCH = "true or false (also 1, 0, yes, no, on, off)"


def _unquoted(text: str) -> str:
    """Removes what env files and copy-and-paste leave around a value."""
    text = text.strip().strip("\ufeff\u200b").strip()
    pairs = ('""', "''", "\u201c\u201d", "\u2018\u2019")
    quoted = len(text) > 1 and text[0] + text[-1] in pairs and text[0] not in text[1:-1]
    return _unquoted(text[1:-1]) if quoted else text


def _seconds(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    text = str(value).lower()
    parts = re.findall(rf"({_NUMBER})\s*([a-z]*)\s*", text)
    whole = re.fullmatch(rf"{_NUMBER}\s*[a-z]*|(?:\d+\s*[a-z]+\s*){{2,4}}", text)
    if not whole or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _seconds_or_off(value: object) -> float | None:
    return None if value is None or value is False or str(value).lower() in _OFF else _seconds(value)


def _whole(value: object) -> object:
    # "1.000" is a thousand in much of the world, and "1,000" is one there.
    if isinstance(value, bool) or (isinstance(value, str) and re.fullmatch(r"\d{1,3}[.,]\d{3}", value)):
        raise ValueError
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


def _size(value: object) -> str:
    """`ByteSize` knows neither `10G` nor `1e9`, and would read `1,5GB` as one byte."""
    match = re.fullmatch(rf"({_NUMBER})\s*([kmgt]i?)?b?", str(value).lower())
    if not match:
        raise ValueError
    return f"{min(float(match[1]), 2.0**62):f}{match[2] or ''}b"


def _items(text: str) -> list[str]:
    """Brackets can belong to a glob, and spaces to a key. They mark a list only where that is plain."""
    if re.fullmatch(r"""\[[^\[\]]*[,'"/*][^\[\]]*\]|\[\s*["'].*["']\s*,?\s*\]""", text):
        text = text[1:-1]
    items = []
    for item in text.split(","):
        words = _unquoted(item).split()
        items += words if all(re.search("[*/]", word) for word in words) else [item]
    return items


def _globs(value: object) -> tuple[str, ...]:
    items = _items(value) if isinstance(value, str) else value
    if not isinstance(items, Iterable) or not all(isinstance(item, str) for item in items):
        raise ValueError
    globs = tuple(filter(None, map(_unquoted, items)))
    if len(globs) == 1 and globs[0].lower() in ("none", "off", "all"):
        return ("*",) if globs[0].lower() == "all" else ()
    if "none" in map(str.lower, globs) or (isinstance(value, str) and not globs):
        raise ValueError
    return globs


def _checks(value: object) -> tuple[str, ...]:
    items = _globs(value)
    if items == ("*",):
        return CHECKS
    # A name may be typed as a plural, or with a hyphen.
    words = [
        word.replace("-", "_") for item in items for word in re.split(r"[\s;]+", item.lower().strip("[]"))
    ]
    names = {spelling: name for name in CHECKS for spelling in (name, f"{name}s", f"{name}es")}
    if not names.keys() >= set(words):
        raise ValueError
    return tuple(dict.fromkeys(names[word] for word in words))


_Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=_A_YEAR)]
_Count = Annotated[int, BeforeValidator(_whole), Field(le=2**62)]
_Globs = Annotated[tuple[str, ...], BeforeValidator(_globs)]


def _variables() -> dict[str, str]:
    """The variables that are set and not empty, by setting name."""
    ours = {name: text for name, text in os.environ.items() if name.upper().startswith(PREFIX)}
    return {name[len(PREFIX) :].lower(): text for name, text in ours.items() if _unquoted(text)}


class _Variables(PydanticBaseSettingsSource):
    """Unlike the stock source, this one takes a blank value as unset and never reads a list as JSON."""

    def get_field_value(self, field: Any, field_name: str) -> tuple[Any, str, bool]:
        return _variables().get(field_name), field_name, False

    def __call__(self) -> dict[str, Any]:
        return {name: text for name, text in _variables().items() if name in self.settings_cls.model_fields}


class Settings(BaseSettings):
    """Every setting. A keyword beats its `TRACKMERGE_*` variable, which beats the default.

    Durations are held in seconds. A bad value raises ValueError, and an unknown keyword TypeError.
    """

    model_config = SettingsConfigDict(env_prefix=PREFIX, frozen=True)

    flush_interval: _Duration = Field(_DEFAULT.flush_interval, description=_DURATION)
    sample_interval: Annotated[
        Annotated[float, Field(ge=0.05, le=_A_YEAR)] | None, BeforeValidator(_seconds_or_off)
    ] = Field(_DEFAULT.sample_interval, description="a duration from 50ms up, such as 1s or 200ms, or off")
    every_n_steps: _Count = Field(_DEFAULT.every_n_steps, ge=1, description="a whole number from 1 up")
    per_rank: _Globs = Field(_DEFAULT.per_rank, description="globs separated by commas, or none")
    max_rank_series: _Count = Field(_DEFAULT.max_rank_series, ge=0, description="a whole number from 0 up")
    max_values_per_minute: _Count = Field(
        _DEFAULT.max_values_per_minute, ge=1, description="a whole number from 1 up, such as 30000"
    )
    stall_timeout: _Duration = Field(_DEFAULT.stall_timeout, description=_DURATION)
    close_timeout: Annotated[float, BeforeValidator(_seconds)] = Field(
        _DEFAULT.close_timeout, ge=0, le=_A_YEAR, description=_DURATION
    )
    dir: Path = Field(Path(_DEFAULT.dir), description="the path of a folder")
    disabled: bool = Field(_DEFAULT.disabled, description=_SWITCH)
    hub_host: str | None = Field(
        _DEFAULT.hub_host, pattern=r"^[\w.:%-]+$", description="an address, host name or network interface"
    )
    hub_port: Annotated[_Count, Field(ge=1, le=65535)] | None = Field(
        _DEFAULT.hub_port, description="a port from 1 to 65535"
    )
    max_buffered_values: _Count = Field(
        _DEFAULT.max_buffered_values, ge=100, description="a whole number from 100 up"
    )
    max_journal_size: Annotated[ByteSize, BeforeValidator(_size)] = Field(
        ByteSize(_DEFAULT.max_journal_size), ge=1000, description="a size from 1kB up, such as 500MB or 10GiB"
    )
    instrument: bool = Field(_DEFAULT.instrument, description=_SWITCH)
    extra_stats: _Globs = Field(_DEFAULT.extra_stats, description="globs separated by commas, all, or none")
    layout: Annotated[Layout, BeforeValidator(lambda value: str(value).lower())] = Field(
        _DEFAULT.layout, description="keys or runs"
    )
    disabled_checks: Annotated[tuple[str, ...], BeforeValidator(_checks)] = Field(
        _DEFAULT.disabled_checks, description=f"all, none, or some of {', '.join(CHECKS)}"
    )

    def __init__(self, **keywords: Any) -> None:
        _check_names(keywords)
        given = {name: v for name, v in keywords.items() if not isinstance(v, str) or _unquoted(v)}
        try:
            super().__init__(**given)
        except ValidationError as error:
            names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
            raise ValueError("\n".join(_refusal(name, given) for name in names)) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _Variables(settings_cls)

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: object) -> object:
        return _unquoted(value) if isinstance(value, str) else value


def load(keywords: dict[str, Any]) -> Config:
    settings = Settings(**keywords)
    values = {**settings.model_dump(), "chosen": tuple(sorted(settings.model_fields_set))}
    values["max_journal_size"] = min(int(values["max_journal_size"]), 2**62)
    return Config(**{**values, "dir": os.path.expanduser(values["dir"])})


def sources() -> dict[str, str]:
    """For each setting, where `Settings()` takes it from."""
    return {name: _variable(name) if name in _variables() else "default" for name in Settings.model_fields}


def _variable(name: str) -> str:
    return PREFIX + name.upper()


def _refusal(name: str, keywords: dict[str, Any]) -> str:
    if name in keywords:
        given = f"{name}={keywords[name]!r} (the keyword for {_variable(name)})"
    else:
        given = f"{_variable(name)}={_variables().get(name)!r}"
    return f"trackmerge: {given} is not valid. Give {Settings.model_fields[name].description}."


def _nearest(name: str) -> str | None:
    plain = name.lower().removeprefix(PREFIX.lower())
    containing = [field for field in Settings.model_fields if len(plain) > 3 and plain in field]
    return next(iter(difflib.get_close_matches(plain, Settings.model_fields, 1) or containing), None)


_once = Once()


def _check_names(keywords: dict[str, Any]) -> None:
    for name in keywords.keys() - Settings.model_fields.keys():
        nearest = _nearest(name)
        hint = f"Did you mean {nearest}?" if nearest else f"Settings: {', '.join(Settings.model_fields)}."
        raise TypeError(f"trackmerge: there is no setting {name!r}. {hint}")
    # A stray variable may come from a cluster-wide profile or a newer release, so it must not end the job.
    for name in sorted(_variables().keys() - Settings.model_fields.keys()):
        nearest = _nearest(name)
        hint = f" Did you mean {_variable(nearest)}?" if nearest else ""
        _once.warn("%s is not a setting, and has no effect.%s", _variable(name), hint, topic=name)
