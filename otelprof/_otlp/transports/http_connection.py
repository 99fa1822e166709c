"""One kept-alive HTTP connection, on which a whole exchange has one deadline."""

import contextlib
import http.client
import socket
import ssl
import threading
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import SplitResult

from otelprof._core.destination.endpoint import basic_authorization
from otelprof._otlp.transports.proxies import address_of, authority_of, proxy_for
from otelprof._otlp.transports.responses import MAX_RESPONSE_BYTES


class ProxyError(OSError):
    pass


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    # Cut at MAX_RESPONSE_BYTES.
    body: bytes


def origin_of(url: SplitResult) -> tuple[str, str, int]:
    return url.scheme, *address_of(url)


class Connection:
    def __init__(self, url: SplitResult, tls: ssl.SSLContext | None) -> None:
        self.origin = origin_of(url)
        self._url = url
        self._tls = tls
        try:
            self._proxy = proxy_for(url, url.scheme, "all")
        except ValueError as error:
            raise ProxyError(str(error)) from None
        self._http = http.client.HTTPConnection(*address_of(url))
        self._http.auto_open = False
        # A second handle on the socket, which stays valid when TLS takes over the first.
        self._handle: socket.socket | None = None
        self._expired = threading.Event()

    def post(
        self, url: SplitResult, headers: Mapping[str, str], body: bytes, timeout_s: float
    ) -> Answer:
        """Raises OSError (TimeoutError at the deadline) or HTTPException."""
        # A socket's timeout starts again at each byte, so it never stops a peer that drips.
        self._expired.clear()
        watchdog = threading.Timer(timeout_s, self._expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            if self._http.sock is not None:
                # The receiver may have closed the connection while it was idle.
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                    return self._exchange(url, headers, body)
            self._connect(timeout_s)
            return self._exchange(url, headers, body)
        except (OSError, http.client.HTTPException):
            self.close()
            if self._expired.is_set():
                raise TimeoutError from None
            raise
        finally:
            watchdog.cancel()
            watchdog.join()

    def close(self) -> None:
        self._http.close()
        if self._handle is not None:
            self._handle.close()
            self._handle = None

    def _expire(self) -> None:
        self._expired.set()
        if handle := self._handle:
            with contextlib.suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

    def _check_deadline(self) -> None:
        if self._expired.is_set():
            raise TimeoutError

    def _connect(self, timeout_s: float) -> None:
        self.close()
        self._check_deadline()
        try:
            plain = socket.create_connection(address_of(self._proxy or self._url), timeout_s)
        except OSError as error:
            if self._proxy:
                raise ProxyError(error.strerror or str(error)) from None
            raise
        self._http.sock, self._handle = plain, plain.dup()
        self._check_deadline()
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            if self._proxy:
                self._tunnel(plain)
            self._http.sock = self._tls.wrap_socket(plain, server_hostname=self._url.hostname)
        # From here on the watchdog keeps the time, for this exchange and later ones.
        self._http.sock.settimeout(None)

    def _proxy_headers(self) -> dict[str, str]:
        authorization = basic_authorization(self._proxy) if self._proxy else None
        return {"proxy-authorization": authorization} if authorization else {}

    def _tunnel(self, plain: socket.socket) -> None:
        target = authority_of(self._url)
        headers = {"host": target, **self._proxy_headers()}
        lines = [f"CONNECT {target} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        plain.sendall("\r\n".join(lines).encode())
        with http.client.HTTPResponse(plain, method="CONNECT") as response:
            response.begin()
            if response.status != 200:
                raise ProxyError(f"it answered HTTP {response.status}")

    def _exchange(self, url: SplitResult, headers: Mapping[str, str], body: bytes) -> Answer:
        host = url.netloc.rpartition("@")[2]
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = {"host": host, **headers}
        if self._proxy and not self._tls:
            target = f"http://{host}{target}"
            headers |= self._proxy_headers()
        encoded = {name: value.encode() for name, value in headers.items()}
        # A receiver can refuse a large body before it has read it, and hang up. Its answer counts.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            self._http.request("POST", target, body, encoded)
        with self._http.getresponse() as response:
            self._check_deadline()
            content = b""
            # The status has settled the matter, even if the body never ends.
            with contextlib.suppress(OSError, http.client.HTTPException):
                content = response.read(MAX_RESPONSE_BYTES)
            reusable = response.isclosed() and response.status < 300 and not response.will_close
        if not reusable or self._expired.is_set():
            self.close()
        return Answer(response.status, response.headers, content)
