"""A web server on loopback that serves files from a dict, plainly or as a data set on the Hub."""

import gzip
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

HANG_UP = "hang up"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((self.command, path))
        server.logins.add(self.headers.get("Authorization"))
        if fault := server.fault(self.command, path):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            return None if status == HANG_UP else self._send(status, b"", headers)
        if api := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)(/revision/main|/tree/main/?(.*))?", path):
            answer = {"id": api[1]} if api[3] is None else self._tree(api[3], "recursive=true" in self.path.lower())
            return self._send(200, json.dumps(answer).encode())
        content = server.files.get(re.sub(r"^/(datasets/[^/]+/[^/]+/resolve/main/)?", "", path))
        if content is None:
            return self._send(404, b"")
        headers = {"ETag": hashlib.sha1(content).hexdigest()} if server.versions else {}
        if server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            content, headers["Content-Encoding"] = gzip.compress(content, mtime=0), "gzip"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not server.ranges:
            return self._send(200, content, headers)
        start, end = int(wanted[1]), min(int(wanted[2]) + 1, len(content))
        server.requested.append((start, end))
        if server.fails(start):
            return self._send(503, b"")
        return self._send(
            206, content[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}
        )

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _tree(self, folder, recursive):
        entries = {}
        for name, content in self.server.files.items():
            entries[name] = {"type": "file", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for slash in re.finditer("/", name):
                entries[name[: slash.start()]] = {"type": "directory", "size": 0, "oid": "0" * 40}
        inside = re.escape(f"{folder}/" if folder else "") + (".+" if recursive else "[^/]+")
        return [entry | {"path": name} for name, entry in entries.items() if re.fullmatch(inside, name)]

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            for piece in self.server.pieces(body):
                self.wfile.write(piece)


def at_first(*faults):
    """A `fault` for a server, or a `status_for` for the Hub, that gives these and then none."""
    left = iter(faults)
    return lambda *request: next(left, None)


@contextmanager
def serving(files, *, ranges=True, compresses=False):
    """The server's `files` may be changed. `requested` lists the ranges, and `fails` says which of them to refuse.

    `fault` gives a request's error, as a status, a status and headers, or HANG_UP. `pieces` cuts up a body to send.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.requested, server.fails = files, ranges, [], lambda start: False
        server.compresses = compresses  # for a client that accepts it. Ranges are then of the compressed bytes
        server.requests, server.logins, server.versions = [], set(), True
        server.fault, server.pieces = lambda method, path: None, lambda body: [body]
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda request, address: None  # a client may hang up once it has the headers
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
