"""A loopback server that stands in for GitHub."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch

from ccs_cli.images import datasets


class Handler(SimpleHTTPRequestHandler):
    """Serves files, but first answers with each of the server's `refusals`.

    A refusal is a status, its headers, and perhaps the start of a body.
    """

    def do_GET(self):
        if not self.server.refusals:
            return super().do_GET()
        status, headers, *body = self.server.refusals.pop(0)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.writelines(body)


@contextmanager
def serving(tmp_path, monkeypatch):
    """Downloads come from the folder `site`, and go to the folder `cache`."""
    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site"))
    server.refusals = []
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setattr(datasets, "HOST", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("CCS_DATA_DIR", raising=False)
    yield server
    server.shutdown()
    server.server_close()
