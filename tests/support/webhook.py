"""A webhook on loopback, which keeps the JSON that it gets."""

import http.server
import json
import threading


class Webhook:
    """Its first `failures` answers are errors. `url` is in Apprise's form."""

    def __init__(self, failures=0):
        self.messages, self._failures = [], failures
        webhook = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                webhook._failures -= 1
                webhook.messages += [message] * (webhook._failures < 0)
                self.send_response(200 if webhook._failures < 0 else 503)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"json://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
