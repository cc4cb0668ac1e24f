"""Makes text safe to store and to print."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping

_USER = re.compile(
    # Up to the last @ before the path. A database's password may hold a slash, but an HTTP port is no password.
    r"(?<=://)[^/\s]*@|(?<=://)(?<!http://)(?<!https://)[^/\s:@\[]+:\S*@|(?<=://)[^/\s:@\[]+:(?!\d*[/?#])\S*@"
)
_QUERY = re.compile(r"(\w://[^\s?]*)\?\S*")
_SECRET_NAME = re.compile(
    r"(TOKENS?|PASSW(OR)?D|PASSPHRASE|SECRETS?|KEYS?|CREDENTIALS?|AUTHORIZATION)(_|\d|$)"
    r"|_(PAT|PASS|PWD|WEBHOOK|WEBHOOK_URL|CONNECTION_STRING)$",
    re.IGNORECASE,
)
_NAMES = r"(?:token|passw(?:or)?d|pwd|passphrase|secret|credentials?|signature|"
_NAMES += r"(?:api|access|account|secret|private)[-_]?key)"
_VALUE = r"""(?:(?<=")[^"\n]+|(?<=')[^'\n]+|[^\s"';,&)]+)"""
# In each, the first group stays and the rest goes.
_SHAPES = [
    re.compile(shape, re.IGNORECASE)
    for shape in (
        rf"""(--[\w-]{{0,40}}?(?:{_NAMES}|key|pass|auth)(?:\s+|["'],\s*)["']?)(?!-){_VALUE}""",
        rf"""({_NAMES}(?:["']?\s?=(?!=)\s?|["']:\s*|:\s(?=\S{{16}}))["']?){_VALUE}""",
        r"""(\bauthorization["']?\s*[:=]\s*["']?(?:(?:basic|bearer|token|digest)\s+)?|\bbearer\s+)[\w.~+/=-]{6,}""",
        r"""((?:\s|["'])(?:-u|--user)(?:\s+|["'],\s*["'])[^\s:"']+:)[^\s"']+""",
        r"""(\bhttps?://[^\s/"']*hook[^\s/"']*/|\bhttps?://[^\s"']{1,200}?/(?:\w*hooks?\w*|bot(?=\d))/?)[^\s"')]+""",
        r"\b(hf_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|sk-|dapi|AKIA|eyJ)(?=[\w.-]*\d)[\w.-]{16,}",
    )
]
_SHORTEST_SECRET = 8  # A shorter value would be found in text that has nothing to do with it.
_secrets: deque[str] = deque(maxlen=256)


def redact(text: str) -> str:
    """Removes user names, passwords and query strings from the URLs in a text."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def keep_secret(values: Iterable[str]) -> None:
    """A server may quote a credential in its error, even one that has been replaced since."""
    _secrets.extend({value for value in values if len(value) >= _SHORTEST_SECRET} - {*_secrets})


def secrets_in(variables: Mapping[str, str]) -> list[str]:
    return [value for name, value in variables.items() if _SECRET_NAME.search(name)]


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name cannot steer a terminal or break a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def without_credentials(text: str) -> str:
    """Also removes the values of the environment's tokens and keys, and what has the shape of a credential."""
    keep_secret(secrets_in(dict(os.environ)))
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "...")
    for shape in _SHAPES:
        text = shape.sub(r"\1...", text)
    return redact(text)


def brief(error: BaseException) -> str:
    """One line, without credentials."""
    return printable(" ".join(without_credentials(f"{type(error).__name__}: {error}").split()))[:300]
