"""The receiver's HTTP side: protobuf or JSON, plain or compressed."""

import socketserver
import sys
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol

from google.rpc.status_pb2 import Status

from otelprof._otlp.otlp_json import to_json
from otelprof._otlp.receiver.limits import MAX_CHUNKS, Refusal, check_size, too_large

_JSON = "application/json"
_PROTOBUF = "application/x-protobuf"


class Route(Protocol):
    def __call__(self, body: bytes, *, as_json: bool = False, compressed: bool = False) -> None:
        """Takes a request. Raises Refusal."""


class HttpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int], routes: Mapping[str, Route]) -> None:
        self.routes = routes
        super().__init__(address, _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A sender that goes away is not our fault.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60
    server: HttpServer

    def do_POST(self) -> None:
        as_json = self.headers.get_content_type() == _JSON
        try:
            self._accept(self._read_body(), as_json)
            status, body = 200, b"{}" if as_json else b""
        except Refusal as refusal:
            reason = Status(message=refusal.reason)
            status, body = (
                refusal.status,
                to_json(reason) if as_json else reason.SerializeToString(),
            )
        self.send_response(status)
        self.send_header("Content-Type", _JSON if as_json else _PROTOBUF)
        self.send_header("Content-Length", str(len(body)))
        if status != 200:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        return None

    def _accept(self, body: bytes, as_json: bool) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        if route is None:
            raise Refusal(404, f"the paths are {' and '.join(self.server.routes)}")
        if not as_json and self.headers.get_content_type() != _PROTOBUF:
            raise Refusal(415, f"the content types are {_PROTOBUF} and {_JSON}")
        encoding = self.headers.get("Content-Encoding", "").lower()
        if encoding not in ("", "identity", "gzip", "deflate"):
            raise Refusal(415, "the content encodings are gzip and deflate")
        route(body, as_json=as_json, compressed=encoding in ("gzip", "deflate"))

    def _read_body(self) -> bytes:
        framing = self.headers.get("Transfer-Encoding", "").lower()
        if not framing and "Content-Length" in self.headers:
            return self._read(self.headers["Content-Length"], 10, 0)
        if framing != "chunked":
            raise Refusal(411, "the body needs a Content-Length, or chunked transfer encoding")
        body = bytearray()
        for _ in range(MAX_CHUNKS):
            size = self.rfile.readline(1024).partition(b";")[0].decode("latin-1")
            chunk = self._read(size, 16, len(body))
            self.rfile.readline(1024)
            if not chunk:
                return bytes(body)
            body += chunk
        raise too_large(MAX_CHUNKS, "chunks")

    def _read(self, size: str, base: int, already: int) -> bytes:
        try:
            length = int(size, base)
        except ValueError:
            length = -1
        check_size(already + length)
        if length < 0 or len(data := self.rfile.read(length)) < length:
            raise Refusal(400, "the body does not have the length it declares")
        return data
