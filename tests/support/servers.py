"""Loopback servers: a real `mlflow server`, a proxy that injects faults, and a stand-in for W&B's."""

import contextlib
import gzip
import http.client
import http.server
import json
import sys
import threading
import urllib.request

from tests.support import inside, runs
from tests.support.jobs import free_port


def start_mlflow_server(job):
    """Serves the job's own SQLite store, until the job is cleaned up. Returns the URL."""
    port = free_port()
    store = f"sqlite:///{job.folder}/mlflow.db"
    flags = ["--host=127.0.0.1", f"--port={port}", "--workers=1", f"--backend-store-uri={store}"]
    # Without SPT_NOENV, gunicorn's process title overwrites the mark by which the job finds its processes.
    env = {"MLFLOW_TRACKING_URI": None, "SPT_NOENV": "1"}
    job.spawn([sys.executable, "-m", "mlflow", "server", *flags], env)

    def healthy():
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5),
        ):
            return True
        return False

    inside.until(healthy, 180, "mlflow server")
    return f"http://127.0.0.1:{port}"


class Server(contextlib.AbstractContextManager):
    """Subclasses give `answer(method, path, headers, body)`, which returns a status and a body."""

    def __init__(self):
        outer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = outer.answer(self.command, self.path, self.headers, body)
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(reply)))
                    self.end_headers()
                    self.wfile.write(reply)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

            def log_message(self, *arguments):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


class FaultyProxy(Server):
    """`fault(path, body)` returns None to pass a request on, a status to refuse it, or "lose the answer"."""

    def __init__(self, url):
        self.fault = lambda path, body: None
        self.faults = 0
        self._host = url.removeprefix("http://")
        super().__init__()

    def answer(self, method, path, headers, body):
        fault = self.fault(path, body)
        self.faults += fault is not None
        if isinstance(fault, int):
            return fault, b"injected fault"
        with contextlib.closing(http.client.HTTPConnection(self._host, timeout=120)) as connection:
            connection.request(method, path, body, {"Content-Type": headers.get("Content-Type", "")})
            response = connection.getresponse()
            return (503, b"injected fault") if fault else (response.status, response.read())


class WandbServer(Server):
    """Answers what the client needs to log online. `operations` adds answers, by a word of the query."""

    def __init__(self):
        self.history, self.queries, self.uploads, self.exit_codes = [], [], {}, []
        self.streamed = {}  # The latest lines of each file.
        self.operations = {"upsertBucket": self._upsert_bucket, "createRunFiles": self._create_files}
        self.operations["ServerFeaturesQuery"] = lambda variables: {"serverInfo": {"features": []}}
        super().__init__()
        self.env = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40}

    def run(self):
        return runs.wandb_run(list(self.history))

    def answer(self, method, path, headers, body):
        if method == "PUT":
            self.uploads[path.removeprefix("/uploads/")] = body
            return 200, b"{}"
        request = json.loads(
            gzip.decompress(body) if headers.get("Content-Encoding") == "gzip" else body or "{}"
        )
        if path.endswith("/file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.history += map(json.loads, lines)
            self.streamed |= {name: file["content"] for name, file in request.get("files", {}).items()}
            self.exit_codes += [request["exitcode"]] if "exitcode" in request else []
            return 200, b"{}"
        self.queries.append(request)
        answers = [answer for word, answer in self.operations.items() if word in request.get("query", "")]
        return 200, json.dumps(
            {"data": answers[0](request.get("variables") or {}) if answers else {}}
        ).encode()

    def _upsert_bucket(self, variables):
        project = {
            "id": "p",
            "name": variables.get("project") or "tests",
            "entity": {"id": "e", "name": "team"},
        }
        bucket = {"id": "b", "name": variables.get("name") or "run", "displayName": "run", "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def _create_files(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/uploads/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
