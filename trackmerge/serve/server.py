"""The HTTP server. Every address begins with a secret, and none is ever taken for a path on the disk.

/SECRET/                     leads to the newest run
/SECRET/list                 lists the runs
/SECRET/runs/NAME/           a run's page
/SECRET/runs/NAME/data       that page's data, unless it is still the `version` that the page has
/SECRET/runs/NAME/detail     one chart, zoomed in
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec

from trackmerge.journal.blocks import JournalError
from trackmerge.journal.runs import runs_in
from trackmerge.report import html
from trackmerge.serve import detail, listing
from trackmerge.serve.follower import Follower

# A tunnel may end on any port. Any other name may be a foreign site's, pointed at this address.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_FOLLOWED_RUNS = 3
_FURTHEST = 2.0**62
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class _Answer(NamedTuple):
    """A response, and the headers that are its own."""

    status: HTTPStatus
    text: str = ""
    kind: str = "text/plain"
    headers: tuple[tuple[str, str], ...] = ()


class Server(ThreadingHTTPServer):
    """Serves the runs in `folder` on loopback. Its link opens `first`, or else the newest."""

    def __init__(self, folder: Path, port: int, first: Path | None = None) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.link = f"http://127.0.0.1:{self.server_port}/{(secret := secrets.token_urlsafe(18))}/"
        self._secret, self._folder, self._first = secret, folder, first
        self._follower = functools.lru_cache(_FOLLOWED_RUNS)(Follower)
        self._zooming = threading.Lock()  # One zoom at a time bounds the memory.

    def read_ahead(self) -> None:
        """So that the first page and the first zoom are quick."""
        with contextlib.suppress(JournalError, OSError):
            if run := self._opening():
                detail.prepare(self._follower(run).snapshot().contents.attempts[-1])

    def answer(self, host: str, address: str) -> _Answer:
        path, _, query = address.partition("?")
        _, secret, *parts = [*map(unquote, path.split("/")), *[""] * (path.count("/") < 1)]
        if not _OWN_HOST.fullmatch(host):
            return _Answer(
                HTTPStatus.FORBIDDEN, "Open this page as 127.0.0.1 or localhost, through an SSH tunnel."
            )
        if not secrets.compare_digest(secret.encode(), self._secret.encode()):
            return _Answer(HTTPStatus.FORBIDDEN, "Use the whole link that `trackmerge serve` has printed.")
        runs = {run.name: run for run in self._runs()}
        match parts:
            case []:
                return _moved(f"/{secret}/")
            case [""] if run := self._opening():
                return _moved(f"/{secret}/{listing.link_to(run)}")
            case [""] | ["list"]:
                return _Answer(HTTPStatus.OK, listing.page(self._folder, list(runs.values())), "text/html")
            case ["runs", name, "" | "data" | "detail" as part] if name in runs:
                return self._of_run(self._follower(runs[name]), part, dict(parse_qsl(query)))
        return _Answer(HTTPStatus.NOT_FOUND, "There is no such run or page.")

    def _of_run(self, follower: Follower, part: str, given: dict[str, str]) -> _Answer:
        version, contents, description = follower.snapshot()
        if part == "":
            return _Answer(HTTPStatus.OK, html.page(description, version), "text/html")
        if part == "data" and given.get("version") == version:
            return _Answer(HTTPStatus.NO_CONTENT)
        if part == "data":
            return _Answer(HTTPStatus.OK, description, "application/json", (("X-Version", version),))
        try:
            title, section, span = (
                given["title"],
                given["section"],
                (float(given["from"]), float(given["to"])),
            )
        except (KeyError, ValueError):
            span = math.nan, math.nan
        if not -_FURTHEST < span[0] <= span[1] < _FURTHEST:
            return _Answer(
                HTTPStatus.BAD_REQUEST, "Give a chart's title and section, and two numbers in order."
            )
        with self._zooming:
            grids = detail.detail(contents, title, section, span, by_step=given.get("axis") == "step")
        return _Answer(HTTPStatus.OK, msgspec.json.encode(grids).decode(), "application/json")

    def _runs(self) -> list[Path]:
        """A link to a folder elsewhere is none of them."""
        return [run for run in runs_in(self._folder) if run.resolve().is_relative_to(self._folder.resolve())]

    def _opening(self) -> Path | None:
        return next((run for run in reversed(self._runs()) if self._first in (None, run)), None)


class _Handler(BaseHTTPRequestHandler):
    """Only GET is answered."""

    server: Server
    timeout = 60

    def do_GET(self) -> None:
        try:
            answer = self.server.answer(self.headers.get("Host", ""), self.path)
        except (JournalError, OSError) as error:
            answer = _Answer(HTTPStatus.SERVICE_UNAVAILABLE, f"The journal cannot be read just now: {error}")
        body = answer.text.encode(errors="replace")
        content = {"Content-Type": f"{answer.kind}; charset=utf-8", "Content-Length": str(len(body))}
        with contextlib.suppress(ConnectionError):  # The page has been closed.
            self.send_response(answer.status)
            for name, value in (*content.items(), *_HEADERS.items(), *answer.headers):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Each line would hold the secret."""


def _moved(address: str) -> _Answer:
    return _Answer(HTTPStatus.FOUND, headers=(("Location", address),))
