"""What the server gives, and to whom."""

import http.client
import re
import socket
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support import inside
from tests.support.journals import Journal
from trackmerge.cli import main
from trackmerge.model.manifest import Address


def get(link, address=None, host=None, method="GET"):
    parts = urlsplit(link)
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)
    connection.request(
        method, parts.path if address is None else address, headers={"Host": host} if host else {}
    )
    with connection.getresponse() as answer:
        return answer.status, answer.headers.get("Location") or answer.read().decode()


def run_in(folder, name="a run", **options):
    return Journal(folder / name, 2, **options).log("private_loss", np.ones((5, 2))).close()


def test_nothing_is_served_without_the_secret_or_to_a_foreign_host(serve, tmp_path):
    run_in(tmp_path)
    link = serve(tmp_path)
    status, page = get(link)
    assert status == 302 and "private_loss" in get(link, page)[1]
    for address in ("/", "*", "/list", "/runs/a%20run/", "/%C3%A9%FF", "/~" + page[2:] + "x"):
        assert get(link, address)[0] == 403
    for host in (
        "example.test",
        "127.0.0.1.example.test",
        "localhost@example.test",
        "localhost:1.example.test",
    ):
        assert get(link, page, host)[0] == 403
    for host in ("localhost:9000", "LOCALHOST", "[::1]:1"):
        assert get(link, page, host)[0] == 200
    assert get(link, page, method="POST")[0] == 501


def test_nothing_outside_the_folder_is_served_and_no_file_changes(serve, tmp_path):
    run, outside = run_in(tmp_path / "journals"), run_in(tmp_path / "elsewhere", "other")
    (tmp_path / "journals" / "linked").symlink_to(outside)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    link = serve(run.parent)
    root = urlsplit(link).path
    for address in (
        "runs/linked/",
        "runs/..%2Felsewhere%2Fother/",
        "runs/../../elsewhere/other/",
        "runs/a%20run/1/manifest.json",
    ):
        assert get(link, root + address)[0] == 404
    assert "linked" not in get(link, root + "list")[1]
    assert (
        get(link, root + "runs/a%20run/detail?title=private_loss&section=Training&from=1&to=3&axis=step")[0]
        == 200
    )
    for query in (
        "",
        "title=x&section=y&from=nan&to=1",
        "title=x&section=y&from=2&to=1",
        "title=x&section=y&from=0&to=1e99",
    ):
        assert get(link, f"{root}runs/a%20run/detail?{query}")[0] == 400
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_the_list_leads_to_each_run_and_names_stay_text(serve, page, tmp_path):
    run_in(tmp_path, "older #1", sinks=[Address("object", "A sink", name="<img src=x> first")])
    run_in(tmp_path, "newer")
    page.goto(serve(tmp_path))
    assert page.inner_text("h1") == "newer"
    page.get_by_role("link", name="All runs").click()
    assert page.locator("td a").all_inner_texts() == ["newer", "<img src=x> first"]
    page.get_by_role("link", name="first").click()
    assert (page.inner_text("h1"), page.inner_text("#state")) == ("<img src=x> first", "finished at step 0")


@pytest.mark.parametrize(
    ("given", "opens"), [((), "new"), ((".",), "new"), (("old",), "old"), ((".trackmerge/old/1",), "old")]
)
def test_the_command_prints_one_link_and_the_tunnel(job, given, opens):
    for name in ("old", "new"):
        run_in(job.folder / ".trackmerge", name)
    job.spawn([sys.executable, "-m", "trackmerge", "serve", *given])
    inside.until(lambda: "ssh" in job.output())
    (link,) = re.findall(r"http\S+", job.output())
    port = urlsplit(link).port
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in job.output()
    assert get(link)[1].endswith(f"/runs/{opens}/")


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(main, ["serve", str(tmp_path), "--port", str(port)])
    assert result.exit_code == 1 and f"Port {port} cannot be used" in result.output
