"""Reads settings from keywords and `TRACKMERGE_*` variables, in the forms in which people type them.

`model/config.py` declares the settings. This module has a parser for each syntax, and builds the pydantic model
`Settings` from the declarations. It is imported only when there is a value to check, since pydantic loads slowly.
"""

from __future__ import annotations

import datetime
import difflib
import math
import numbers
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints

from pydantic import BeforeValidator, ByteSize, Field, ValidationError, create_model, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from trackmerge.model.config import CHECKS, SECRETS, Accepts, Config, Syntax
from trackmerge.model.notices import Once

PREFIX = "TRACKMERGE_"
_NUMBER = r"\+?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400.0),
}
_OFF = {"off", "none", "no", "false", "never", "disabled"}
_OF_A_SHELL = {"|", "||", "&&", ">", ">>", "<", "2>&1", ";"}
_LARGEST = 2**62  # Counts and sizes must fit the 64-bit integers of messages.


def _unquoted(text: str) -> str:
    """Removes what env files and copy-and-paste leave around a value."""
    text = text.strip().strip("\ufeff\u200b").strip()
    pairs = ('""', "''", "\u201c\u201d", "\u2018\u2019")
    quoted = len(text) > 1 and text[0] + text[-1] in pairs and text[0] not in text[1:-1]
    return _unquoted(text[1:-1]) if quoted else text


def seconds(value: object) -> float:
    """Reads a duration such as `90`, `500ms`, `1h30m` or `2 days`. Anything else raises ValueError."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    text = _unquoted(str(value)).lower()
    parts = re.findall(rf"({_NUMBER})\s*([a-z]*)\s*", text)
    whole = re.fullmatch(rf"{_NUMBER}\s*[a-z]*|(?:\d+\s*[a-z]+\s*){{2,6}}", text)
    if not whole or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{value!r} is not a duration such as 30s, 10min, 1h30m or 2d")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _seconds_or_off(value: object) -> float | None:
    return None if value is None or value is False or str(value).lower() in _OFF else seconds(value)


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
    return f"{min(float(match[1]), _LARGEST):f}{match[2] or ''}b"


def _items(text: str) -> list[str]:
    """Splits a list. A glob may hold brackets and a key spaces, so these are list syntax only if unambiguous."""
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


def _urls(value: object) -> tuple[str, ...]:
    """A comma within a URL, as between a mail's recipients, separates nothing."""
    text = (
        value
        if isinstance(value, str)
        else " ".join(map(str, value))
        if isinstance(value, list | tuple)
        else ""
    )
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    words = re.split(r"""[\s,;]*\s[\s,;]*|[,;]+(?=["']?\w+://)""", text.strip(" ,;"))
    urls = tuple(dict.fromkeys(filter(None, map(_unquoted, words))))
    if text.lower() in _OFF or value == ():
        return ()
    if not urls or not all(re.match(r"[A-Za-z][\w+-]*://", url) for url in urls):
        raise ValueError
    return urls


def _command(value: object) -> str:
    text = shlex.join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if not _OF_A_SHELL.isdisjoint(shlex.split(text, posix=False)):
        raise ValueError
    words = shlex.split(text)
    return "" if text.lower() in _OFF else shlex.join([*map(os.path.expanduser, words[:1]), *words[1:]])


def _lower_case(value: object) -> str:
    return str(value).lower()


_PARSERS: dict[Syntax, Callable[[object], object]] = {
    "duration": seconds,
    "duration or off": _seconds_or_off,
    "count": _whole,
    "size": _size,
    "globs": _globs,
    "checks": _checks,
    "word": _lower_case,
    "urls": _urls,
    "command": _command,
}
# pydantic parses these itself. `Config` holds them as a plain str and int, which msgspec can encode.
_PYDANTIC_TYPES: dict[Syntax, type] = {"path": Path, "size": ByteSize}


def _field(kind: Any, accepts: Accepts, default: object) -> tuple[Any, Any]:
    """The annotation and the default of one setting, as pydantic's `create_model` takes them."""
    if accepts.syntax in _PYDANTIC_TYPES:
        kind = _PYDANTIC_TYPES[accepts.syntax]
        default = kind(default)
    most = _LARGEST if accepts.syntax == "count" and accepts.le is None else accepts.le
    annotation: Any = Annotated[kind, Field(gt=accepts.gt, ge=accepts.ge, le=most, pattern=accepts.pattern)]
    if accepts.syntax in _PARSERS:
        annotation = Annotated[annotation, BeforeValidator(_PARSERS[accepts.syntax])]
    return annotation, Field(
        default, description=accepts.description, repr=accepts.syntax not in ("urls", "command")
    )


def _fields() -> dict[str, Any]:
    """A pydantic field for each setting that `Config` declares."""
    defaults = Config()
    fields = {}
    for name, hint in get_type_hints(Config, include_extras=True).items():
        match get_args(hint):
            case (kind, Accepts() as accepts):
                fields[name] = _field(kind, accepts, getattr(defaults, name))
    return fields


if TYPE_CHECKING:

    class _Fields(BaseSettings):
        """Type checkers cannot see fields that are made at run time."""

        def __getattr__(self, name: str) -> Any: ...

else:
    _Fields = create_model("_Fields", __base__=BaseSettings, **_fields())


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


class Settings(_Fields):
    """Every setting. A keyword beats its `TRACKMERGE_*` variable, which beats the default.

    Durations are held in seconds. A bad value raises ValueError, and an unknown keyword TypeError.
    """

    model_config = SettingsConfigDict(env_prefix=PREFIX, frozen=True)

    def __init__(self, **keywords: Any) -> None:
        _check_names(keywords)
        given = {name: v for name, v in keywords.items() if not isinstance(v, str) or _unquoted(v)}
        try:
            super().__init__(**given)
        except ValidationError as error:
            names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
            raise ValueError("\n".join(_error_message(name, given) for name in names)) from None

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
    def _unquote(cls, value: object) -> object:
        return _unquoted(value) if isinstance(value, str) else value


def load(keywords: dict[str, Any]) -> Config:
    """Checks the keywords and the environment, and returns the settings in force."""
    settings = Settings(**keywords)
    values = {**settings.model_dump(), "chosen": tuple(sorted(settings.model_fields_set))}
    values["max_journal_size"] = min(int(values["max_journal_size"]), _LARGEST)
    values["dir"] = os.path.expanduser(values["dir"])
    return Config(**values)


def sources() -> dict[str, str]:
    """For each setting, where `Settings()` takes it from."""
    return {name: _variable(name) if name in _variables() else "default" for name in Settings.model_fields}


def _variable(name: str) -> str:
    return PREFIX + name.upper()


def _error_message(name: str, keywords: dict[str, Any]) -> str:
    if name in SECRETS:
        given = _variable(name)
    elif name in keywords:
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
