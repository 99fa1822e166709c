"""HTTP through `requests`, with one deadline for a whole exchange."""

import contextlib
import logging
import socket
import ssl
import threading
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult

import requests
import urllib3
from requests.adapters import HTTPAdapter

from otelprof._otlp.transports.responses import MAX_RESPONSE_BYTES

# Its messages quote the URL, whose query can hold a token. This module never runs in the job.
logging.getLogger("urllib3").setLevel(logging.CRITICAL)


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    # Decompressed, and cut at MAX_RESPONSE_BYTES.
    body: bytes


class Connection(HTTPAdapter):
    """For one origin. Unlike a session, it follows no redirect and reads no `.netrc`."""

    def __init__(self, tls: ssl.SSLContext | None, proxy: SplitResult | None) -> None:
        self._tls, self._proxies = tls, {"all": proxy.geturl()} if proxy else {}
        # A second handle on the socket, which stays valid when TLS takes over the first.
        self._handle: socket.socket | None = None
        self._expired = self._used = False
        super().__init__()

    def post(self, url: str, headers: Mapping[str, str], body: bytes, timeout_s: float) -> Answer:
        """Raises OSError, which is a TimeoutError at the deadline."""
        encoded = {name: value.encode() for name, value in headers.items()}
        request = requests.Request("POST", url, encoded, data=body).prepare()
        # The library's timeout starts again at each byte, so it never stops a peer that drips.
        watchdog = threading.Timer(timeout_s, self._expire)
        watchdog.daemon, self._expired = True, False
        watchdog.start()
        try:
            if self._used:
                # A firewall may have forgotten the connection while it was idle.
                with contextlib.suppress(requests.ConnectionError):
                    return self._exchange(request, timeout_s)
            self._used = True
            return self._exchange(request, timeout_s)
        except OSError as error:
            if self._expired or isinstance(error, requests.Timeout):
                raise TimeoutError from None
            raise
        finally:
            watchdog.cancel()
            watchdog.join()

    def close(self) -> None:
        super().close()
        self._watch(None)

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> Any:
        host, _ = super().build_connection_pool_key_attributes(*args, **options)
        return host, {"ssl_context": self._tls} if self._tls else {}

    def cert_verify(self, conn: Any, *_: Any, **__: Any) -> None:
        """Called with each request's pool. The context has the certificates, so none are added."""
        watch = self._watch

        class Watched(type(conn).ConnectionCls):  # type: ignore[misc]
            def _new_conn(self) -> Any:
                watch((sock := super()._new_conn()).dup())
                return sock

            def request(self, *args: Any, **options: Any) -> None:
                # A receiver can refuse a large body unread, and hang up. Its answer counts.
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                    super().request(*args, **options)

        conn.ConnectionCls = Watched

    def _exchange(self, request: requests.PreparedRequest, timeout_s: float) -> Answer:
        if self._expired:
            raise TimeoutError
        with self.send(request, stream=True, timeout=timeout_s, proxies=self._proxies) as response:
            if self._expired:
                raise TimeoutError  # What looks like the end of the headers is our own doing.
            body = b""
            # The status has settled the matter, even if the body never ends.
            with contextlib.suppress(urllib3.exceptions.HTTPError, zlib.error):
                raw = response.raw.read(MAX_RESPONSE_BYTES)
                zipped = response.headers.get("content-encoding", "").lower() == "gzip"
                body = zlib.decompressobj(31).decompress(raw, MAX_RESPONSE_BYTES) if zipped else raw
        return Answer(response.status_code, response.headers, body)

    def _watch(self, handle: socket.socket | None) -> None:
        if self._handle is not None:
            self._handle.close()
        self._handle = handle
        if self._expired:
            self._expire()

    def _expire(self) -> None:
        self._expired = True
        if handle := self._handle:
            with contextlib.suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)


def root_cause(error: BaseException) -> BaseException:
    """The error of the socket or of TLS, which the libraries wrap several times."""
    while type(error).__module__.startswith(("requests", "urllib3")):
        inner = (error.__cause__, *error.args, error.__context__)
        if not (causes := [item for item in inner if isinstance(item, BaseException)]):
            break
        error = causes[0]
    return error
