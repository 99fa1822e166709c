"""The receiver's HTTP side: protobuf or JSON, plain or gzip."""

import socketserver
import sys
import zlib
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status

from otelprof._ship.otlp_json import from_json, to_json

MAX_REQUEST_BYTES = 64 << 20
_JSON = "application/json"
_PROTOBUF = "application/x-protobuf"


class Route(NamedTuple):
    kind: type[Message]
    accept: Callable[[Any], None]


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason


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
        except _Refusal as refusal:
            reason = Status(message=refusal.reason.encode(errors="replace").decode())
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
            raise _Refusal(404, f"the paths are {' and '.join(self.server.routes)}")
        if not as_json and self.headers.get_content_type() != _PROTOBUF:
            raise _Refusal(415, f"the content types are {_PROTOBUF} and {_JSON}")
        try:
            body = self._decompress(body)
            message = from_json(body, route.kind) if as_json else route.kind.FromString(body)
        except (ValueError, DecodeError, zlib.error) as error:
            raise _Refusal(400, f"the body is not OTLP: {error}") from None
        try:
            route.accept(message)
        except OSError as error:
            raise _Refusal(503, str(error)) from None

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._read(self.headers.get("Content-Length", "0"), 10, 0)
        body = bytearray()
        while True:
            size = self.rfile.readline(1024).partition(b";")[0].decode("latin-1")
            chunk = self._read(size, 16, len(body))
            self.rfile.readline(1024)
            if not chunk:
                return bytes(body)
            body += chunk

    def _read(self, size: str, base: int, already: int) -> bytes:
        try:
            length = int(size, base)
        except ValueError:
            length = -1
        _check_size(already + length)
        if length < 0 or len(data := self.rfile.read(length)) < length:
            raise _Refusal(400, "the body does not have the length it declares")
        return data

    def _decompress(self, body: bytes) -> bytes:
        encoding = self.headers.get("Content-Encoding", "").lower()
        if encoding in ("", "identity"):
            return body
        if encoding not in ("gzip", "deflate"):
            raise _Refusal(415, "the content encodings are gzip and deflate")
        stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)  # either header
        body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
        _check_size(len(body))
        if not stream.eof:
            raise ValueError("the compressed data ends early")
        return body


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise _Refusal(413, f"the limit is {MAX_REQUEST_BYTES} bytes")
