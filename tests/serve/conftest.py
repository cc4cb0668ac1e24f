import threading

import pytest

from tests.support.browser import new_page
from tests.support.report_page import record_drawing
from trackmerge.serve.server import Server


@pytest.fixture
def serve():
    """Serves a folder from this process, and gives the link."""
    servers = []

    def serve(folder):
        servers.append(server := Server(folder, 0))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        return server.link

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def page(browser):
    yield (page := record_drawing(new_page(browser)))
    assert not page.errors
    page.close()
