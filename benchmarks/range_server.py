"""A small HTTP server of byte ranges, on loopback, that can be slow, fail and count."""

from __future__ import annotations

import contextlib
import os
import random
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

FAULTS = ("fail", "cut", "stall", "drop")


class RangeServer(ThreadingHTTPServer):
    """Serves a folder while it is entered. Its settings may be changed at any time."""

    request_queue_size = 1024
    block_on_close = False

    delay = 0.0  # seconds before each answer
    fault_share = 0.0  # of the requests, each of which gets one of ``faults``
    faults: Sequence[str] = FAULTS
    ignores_ranges = False
    version_header: str | None = "ETag"  # or "Last-Modified"
    query: str | None = None  # that a request must have, as that of a signed URL
    authorization: str | None = None  # likewise
    location: str | None = None  # that each request is redirected to
    handshakes_to_spoil = 0

    def __init__(
        self, folder: str | Path, delay: float = 0.0, tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay = Path(folder), delay
        self.url, self._tls = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}", tls
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.random = random.Random(0)
        self.connections: set[socket.socket] = set()
        self.in_flight = 0
        self.reset_counts()

    def reset_counts(self) -> None:
        self.requests = self.bytes_sent = self.faults_made = self.most_in_flight = 0
        self.ranges: list[tuple[str, int, int]] = []  # each file, start and stop that was served

    def finish_request(self, request: Any, client_address: Any) -> None:
        if self._tls is None:
            super().finish_request(request, client_address)
        elif self.handshakes_to_spoil > 0:
            self.handshakes_to_spoil -= 1
            request.recv(1 << 16)
            request.sendall(bytes([21, 3, 3, 0, 2, 2, 80]))  # the alert "internal error"
        else:
            with contextlib.suppress(OSError), self._tls.wrap_socket(request, True) as wrapped:
                super().finish_request(wrapped, client_address)

    def __enter__(self) -> RangeServer:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: RangeServer

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_GET(self) -> None:
        server = self.server
        with server.lock:
            server.requests += 1
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
            is_faulty = server.random.random() < server.fault_share
            fault = server.random.choice(server.faults) if is_faulty else None
            server.faults_made += is_faulty
        try:
            time.sleep(server.delay)
            self._answer(fault)
        finally:
            with server.lock:
                server.in_flight -= 1

    do_HEAD = do_GET

    def _answer(self, fault: str | None) -> None:
        server = self.server
        name, _, query = self.path.partition("?")
        path = server.folder / unquote(name).lstrip("/")
        self.close_connection |= fault in ("cut", "stall", "drop")
        if fault == "stall":
            server.closing.wait()
        elif fault == "fail":
            self._start(503)
        elif fault == "drop":
            return
        elif server.location:
            self._start(302, 0, {"Location": server.location})
        elif server.query not in (None, query):
            self._start(403)
        elif server.authorization not in (None, self.headers["Authorization"]):
            self._start(401)
        elif ".." in path.parts or not path.exists():
            self._start(404)
        elif path.is_dir():
            page = "".join(f'<a href="{quote(one)}"></a>' for one in os.listdir(path)).encode()
            self._start(200, len(page), {"Content-Type": "text/html"})
            self.wfile.write(page * (self.command == "GET"))
        else:
            self._send(path, is_cut=fault == "cut")

    def _send(self, path: Path, is_cut: bool) -> None:
        server = self.server
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            tag = f'"{status.st_ino:x}-{status.st_mtime_ns:x}"'
            versions = {"ETag": tag, "Last-Modified": self.date_time_string(status.st_mtime)}
            headers = {name: one for name, one in versions.items() if name == server.version_header}
            if self.headers["If-Match"] not in (None, tag):
                return self._start(412)
            start, stop = 0, status.st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            if asked and not server.ignores_ranges:
                start, stop = int(asked[1]), min(stop, int(asked[2] or stop) + 1)
                if start >= stop:
                    return self._start(416)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            size = (stop - start) // (2 if is_cut else 1) * (self.command == "GET")
            with server.lock:
                server.bytes_sent += size
                server.ranges.append((path.name, start, start + size))
            self._start(206 if "Content-Range" in headers else 200, stop - start, headers)
            if size:
                self.connection.sendfile(file, start, size)

    def _start(self, status: int, size: int = 0, headers: dict[str, str] | None = None) -> None:
        self.send_response_only(status)
        for name, value in {"Content-Length": str(size), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def served_apart(folder: str | Path, delay: float = 0.0) -> Iterator[str]:
    """Yields the URL of a server in a process of its own, which takes no GIL from the caller."""
    command = [sys.executable, "-I", __file__, str(folder), str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.kill()


if __name__ == "__main__":
    with RangeServer(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()  # until its parent ends
