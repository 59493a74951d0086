"""This module runs test servers on loopback: a mirror with faults, the Hub's API, and MinIO."""

import contextlib
import hashlib
import json
import os
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.commands import wait_until

REPOSITORY = "criteo/CriteoClickLogs"


class Request(NamedTuple):
    """A request that a server received, with its header names in lower case."""

    method: str
    path: str
    query: str
    headers: dict


class WebServer:
    """An HTTP server that serves `files` by path, and records its `requests`.

    Each GET first takes the next fault from `faults[path]`, if there is one. A tuple of status,
    headers and body replaces the response. "garble" zeroes the last 20 bytes, "drop" closes the
    connection partway through the body, and "stall" waits there until `released` is set.
    """

    def __init__(self):
        self.files, self.faults, self.requests = {}, {}, []
        self.honours_range = self.tells_size = self.tells_version = True
        self.released = threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(ConnectionError):
                    outer.handle(self)

            do_HEAD = do_GET  # noqa: N815

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()

    def gets(self, ending=""):
        """Returns the GET requests so far whose path ends with `ending`."""
        return [
            each for each in self.requests if each.method == "GET" and each.path.endswith(ending)
        ]

    def handle(self, handler):
        """Records a request, and sends its response with the next fault applied."""
        url = urlsplit(handler.path)
        headers = {name.lower(): value for name, value in handler.headers.items()}
        request = Request(handler.command, unquote(url.path), url.query, headers)
        self.requests.append(request)
        faults = self.faults.get(request.path) if request.method == "GET" else None
        fault = faults.pop(0) if faults else None
        status, headers, body = fault if isinstance(fault, tuple) else self.answer(request)
        handler.send_response(status)
        for name, value in {
            **({"Content-Length": len(body)} if self.tells_size else {}),
            **headers,
        }.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        if request.method == "GET":
            if fault == "garble":
                body = body[:-20] + bytes(20)
            handler.wfile.write(
                body[: len(body) * 64 // 100] if fault in ("drop", "stall") else body
            )
            if fault == "stall":
                self.released.wait()

    def answer(self, request):
        """Returns the status, headers and body of the response without any fault."""
        if request.path not in self.files:
            return 404, {"Content-Type": "text/html"}, b"<h1>Not found</h1>"
        content = self.files[request.path]
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'} if self.tells_version else {}
        if self.honours_range:
            headers["Accept-Ranges"] = "bytes"
            if match := re.fullmatch(r"bytes=(\d+)-", request.headers.get("range", "")):
                headers["Content-Range"] = f"bytes {match[1]}-{len(content) - 1}/{len(content)}"
                return 206, headers, content[int(match[1]) :]
        return 200, headers, content


class HubServer(WebServer):
    """A server with the routes that huggingface_hub 2.8 calls.

    Requests for files are redirected to `cdn`, a server with another origin.
    """

    PAGE = 2
    """The number of files on each page of a listing."""

    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.commits, self.token = cdn, {}, None
        self.claimed_size = None
        """If this is set, listings give it as the size of every file."""

    def commit(self, files):
        """Makes `files`, a dict of contents by path, the head of main, and returns its hash."""
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        self.cdn.files |= {self.blob(content): content for content in files.values()}
        return self.main

    @staticmethod
    def blob(content):
        """Returns the path at which the CDN serves this content."""
        return f"/{hashlib.sha256(content).hexdigest()}"

    def answer(self, request):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return 401, {}, b""
        pattern = rf"(?:/api)?/datasets/{REPOSITORY}/(revision|tree|resolve)/([^/]+)/?(.*)"
        if not (match := re.fullmatch(pattern, request.path)):
            return 404, {}, b""
        route, revision, path = match[1], self.main if match[2] == "main" else match[2], match[3]
        if revision not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[revision]
        if route == "revision":
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": revision}).encode()
        names = sorted(name for name in files if f"{name}/".startswith(f"{path}/"))
        if not names:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if route == "resolve":
            return 302, {"Location": f"{self.cdn.url}{self.blob(files[path])}?Signature=s"}, b""
        first = int(parse_qs(request.query).get("cursor", [0])[0])
        link = f'<{self.url}{quote(request.path)}?cursor={first + self.PAGE}>; rel="next"'
        entries = [self.entry(name, files[name]) for name in names[first:][: self.PAGE]]
        return (
            200,
            {"Link": link} if names[first + self.PAGE :] else {},
            json.dumps(entries).encode(),
        )

    def entry(self, name, content):
        """Returns the record of one file in the listing of a folder."""
        size = self.claimed_size or len(content)
        lfs = {"oid": self.blob(content)[1:], "size": len(content), "pointerSize": 133}
        oid = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": name, "size": size, "oid": oid, "lfs": lfs}


@contextlib.contextmanager
def minio(folder):
    """Runs MinIO, and yields environment variables that point S3 clients at it and nowhere else."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    key, secret = "dummy-key", "dummy-secret"
    settings = {"ROOT_USER": key, "ROOT_PASSWORD": secret, "BROWSER": "off", "UPDATE": "off"}
    with subprocess.Popen(
        ["minio", "server", "--quiet", "--address", "{}:{}".format(*address), folder / "data"],
        env=os.environ | {f"MINIO_{n}": v for n, v in settings.items()} | {"HOME": str(folder)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as server:

        def listens():
            assert server.poll() is None
            with socket.socket() as client:
                return client.connect_ex(address) == 0

        try:
            wait_until(listens)
            yield {
                "AWS_ENDPOINT_URL": "http://{}:{}".format(*address),
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
        finally:
            server.kill()
