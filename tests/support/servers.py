"""Real HTTP on loopback: a server that records every request and fails on demand, in front of files or of S3."""

import http.client
import logging
import os
import re
import socket
import struct
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

KEY_ID, SECRET_KEY = "dummy-key-id", "dummy-secret-key"


@dataclass
class Exchange:
    method: str
    target: str
    headers: dict
    body_size: int
    sent: int = 0

    @property
    def is_listing(self):
        return "list-type=2" in self.target

    @property
    def is_read(self):
        return "Range" in self.headers

    @property
    def first_byte(self):
        return int(re.match(r"bytes=(\d+)", self.headers["Range"])[1])

    @property
    def is_part(self):
        return "partNumber=" in self.target

    @property
    def is_completion(self):
        return self.method == "POST" and "uploadId=" in self.target


class Server(ThreadingHTTPServer):
    """`answer(exchange, body)` gives the status, headers and body of a sound reply."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.url = answer, f"http://127.0.0.1:{self.server_port}"
        self.log, self._faults = [], []
        self._lock, self._healed = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def fail(self, how, times=None, when=lambda exchange: True):
        """`how` is a status, a whole reply, "reset", "short", "stall", "lost reply", or a function to call first."""
        self._faults.append([how, float("inf") if times is None else times, when])

    def heal(self):
        self._faults = []
        self._healed.set()
        self._healed = threading.Event()

    def stall(self):
        self._healed.wait()

    def record(self, exchange):
        """Returns the fault that it is to meet."""
        with self._lock:
            self.log.append(exchange)
            for fault in self._faults:
                if fault[1] and fault[2](exchange):
                    fault[1] -= 1
                    return fault[0]
        return None

    @property
    def downloaded(self):
        return sum(exchange.sent for exchange in self.log if exchange.is_read)

    def handle_error(self, request, client_address):
        """Clients hang up on answers that they do not want."""

    def __exit__(self, *_):
        self.heal()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        exchange = Exchange(self.command, self.path, dict(self.headers), len(body))
        fault = self.server.record(exchange)
        if callable(fault):
            fault()
        if fault == "stall":
            self.server.stall()
        if fault in ("reset", "stall"):
            return self._reset()
        if isinstance(fault, int):
            fault = fault, {}, b""
        status, headers, reply = fault if isinstance(fault, tuple) else self.server.answer(exchange, body)
        if fault == "lost reply":
            return self._reset()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(reply)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "short":
            reply, self.close_connection = reply[: len(reply) // 2], True
        exchange.sent = len(reply)
        return self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass


def files_in(root, validators=("ETag", "Last-Modified")):
    """A web server that cannot list."""

    def answer(exchange, _body):
        path = Path(root, unquote(urlsplit(exchange.target).path).lstrip("/"))
        if not path.is_file():
            return 404, {}, b""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            known = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
            headers = {name: known[name] for name in validators}
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", exchange.headers["Range"]).groups())
            if first >= status.st_size:
                return 416, headers, b""
            data = os.pread(file.fileno(), last + 1 - first, first)
        return 206, headers | {"Content-Range": f"bytes {first}-{first + len(data) - 1}/{status.st_size}"}, data

    return answer


def passing_on_to(endpoint):
    """The Host header goes unchanged, so signatures still hold."""

    def answer(exchange, body):
        with closing(http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=60)) as connection:
            connection.request(exchange.method, exchange.target, body or None, exchange.headers)
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            for name in ("Connection", "Transfer-Encoding"):
                headers.pop(name, None)
            return reply.status, headers, reply.read()

    return answer


@contextmanager
def s3_endpoint():
    """moto's, unless CKPTFS_TEST_S3_ENDPOINT names a real store on loopback that takes the dummy keys."""
    if chosen := os.environ.get("CKPTFS_TEST_S3_ENDPOINT"):
        assert urlsplit(chosen).hostname == "127.0.0.1", "the tests talk only to loopback"
        yield chosen
        return
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()


class Web:
    """Like Bucket, it is a place that files are put in."""

    def __init__(self, server, root):
        self.server, self.root, self.url = server, root, f"{server.url}/files"

    def put(self, name, data):
        path = self.root / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        later = path.stat().st_mtime + 2 if path.exists() else None
        path.write_bytes(data)
        if later:
            os.utime(path, (later, later))
        return f"{self.url}/{name}"

    def delete(self, name):
        (self.root / "files" / name).unlink()


class Bucket:
    """Filled and inspected by boto3, behind the recording server's back."""

    def __init__(self, server, client):
        self.server, self.client, self.name = server, client, f"test-{os.urandom(6).hex()}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, name, data):
        self.client.put_object(Bucket=self.name, Key=name, Body=data)
        return f"{self.url}/{name}"

    def delete(self, name):
        self.client.delete_object(Bucket=self.name, Key=name)

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", ()))

    def get(self, name):
        return self.client.get_object(Bucket=self.name, Key=name)["Body"].read()

    def download(self, directory):
        for name in self.names():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(self.get(name))
        return directory

    def unfinished_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


def put_all(place, directory, under="run"):
    """Returns the URL that stands for `directory`."""
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        place.put(f"{under}/{path.relative_to(directory)}", path.read_bytes())
    return f"{place.url}/{under}"
