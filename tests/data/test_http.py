"""Inputs on a web server on loopback."""

import gzip
import io
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read, source_of

from shardwalk import paths
from shardwalk.data import files
from shardwalk.errors import UserError

LINES = "".join(f"{n}\t{n * n}\n" for n in range(3000))
ROWS = LINES.replace("\t", " ").splitlines()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        body = server.files.get(self.path.partition("?")[0])
        if self.command == "GET" and server.failures:
            server.failures -= 1
            return self.send_error(503)
        if body is None:
            return self.send_error(404)
        wanted = self.headers["Range"] if server.manner == "ranges" else None
        if wanted:
            begin, end = map(int, wanted.removeprefix("bytes=").split("-"))
            body = body[begin : end + 1]
        self.send_response(206 if wanted else 200)
        if server.manner != "no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(files, "_REQUEST_BYTES", 5000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.manner, server.failures = {}, "ranges", 0
        server.url = f"http://ann:hunter2@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("manner", ["ranges", "no ranges", "no length"])
def test_a_signed_url_is_read_from_any_server_and_its_secrets_are_not_shown(server, manner, caplog):
    caplog.set_level(logging.INFO)
    parquet = io.BytesIO()
    pq.write_table(pa.table({"user": range(3000), "item": [n * n for n in range(3000)]}), parquet)
    server.manner = manner
    server.files = {"/a.tsv.gz": gzip.compress(LINES.encode()), "/b": parquet.getvalue()}
    for name in server.files:
        url = f"{server.url}{name}?sig=secret/item=1/x"
        assert read(url) == ROWS
        with pytest.raises(UserError) as refusal:
            read(url.replace(name, "/absent"))
        shown = f"{caplog.text} {refusal.value} {source_of(url)} {files.list_files(url)}"
        assert "hunter2" not in shown and "secret/" not in shown


def test_a_request_that_fails_in_passing_is_repeated(server, monkeypatch):
    monkeypatch.setattr(paths, "RETRY_PAUSES", (0, 0))
    server.files, server.failures = {"/a.tsv": LINES.encode()}, 2
    assert read(f"{server.url}/a.tsv") == ROWS and not server.failures
