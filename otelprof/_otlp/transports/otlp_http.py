"""OTLP over HTTP, as protobuf."""

import email.utils
import gzip
import http.client
import json
import socket
import ssl
import time
import zlib
from collections.abc import Callable, Mapping
from datetime import timezone
from urllib.parse import SplitResult, urljoin, urlsplit

from otelprof._core.destination import Destination
from otelprof._core.request import Request
from otelprof._core.version import __version__
from otelprof._otlp.transports import responses
from otelprof._otlp.transports.http_connection import Answer, Connection, ProxyError, origin_of
from otelprof._otlp.transports.outcome import Outcome, Refused, Retry
from otelprof._otlp.transports.problems import Problems
from otelprof._otlp.transports.request_headers import RequestHeaders

_COMPRESSORS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
}
_REDIRECTS = (301, 302, 307, 308)
_MAX_REDIRECTS = 5
_FRAMING = ("content-type", "content-length", "content-encoding", "transfer-encoding")
_PROTOBUF = "application/x-protobuf"
# OpenSSL's verification codes.
_EXPIRED, _WRONG_NAME = (10,), (62, 64)


class _UnusableCertificates(Exception):
    pass


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._problems = Problems(destination)
        self._connection: Connection | None = None
        self._own_headers = {"content-type": _PROTOBUF, "user-agent": f"otelprof/{__version__}"}
        if destination.compression != "none":
            self._own_headers["content-encoding"] = destination.compression
        self._headers = RequestHeaders(destination, self._problems)

    def send(self, request: Request) -> Outcome:
        headers = self._headers.read()
        if isinstance(headers, Refused):
            return headers
        compress = _COMPRESSORS.get(self._destination.compression)
        try:
            return self._post(compress(request.body, 1) if compress else request.body, headers)
        except _UnusableCertificates as error:
            return Retry(self._problems.unusable_certificates(str(error)))
        except (OSError, http.client.HTTPException) as error:
            # The next attempt reads the certificates afresh.
            self.close()
            if isinstance(error, TimeoutError):
                return self._problems.no_answer()
            return Retry(self._explain(error))

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _post(self, body: bytes, given: Mapping[str, str]) -> Outcome:
        private = {name: value for name, value in given.items() if name not in _FRAMING}
        deadline = time.monotonic() + self._destination.timeout_s
        url = urlsplit(self._destination.url)
        at_home = True
        for redirects in range(_MAX_REDIRECTS + 1):
            headers = self._own_headers | private if at_home else self._own_headers
            left_s = max(deadline - time.monotonic(), 0.001)
            answer = self._connection_to(url).post(url, headers, body, left_s)
            target = _redirect_target(url, answer)
            if target is None or redirects == _MAX_REDIRECTS:
                break
            at_home = at_home and origin_of(target) == origin_of(url)
            url = target
        outcome = self._judge(answer)
        if isinstance(outcome, Refused) and not at_home:
            # That was not the receiver we were given, and it did not see our credentials.
            place = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
            advice = "headers do not follow a redirect, so set the endpoint to the final address"
            said = f"to {place}, which answered HTTP {answer.status}"
            return Retry(self._problems.answered("with a redirect", said, advice))
        return outcome

    def _connection_to(self, url: SplitResult) -> Connection:
        if self._connection is None or self._connection.origin != origin_of(url):
            self.close()
            self._connection = Connection(url, self._tls() if url.scheme == "https" else None)
        return self._connection

    def _tls(self) -> ssl.SSLContext:
        destination = self._destination
        try:
            context = ssl.create_default_context(cafile=destination.certificate)
            if destination.client_certificate:
                # With no password given, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(destination.client_certificate, destination.client_key, "")
        except OSError as error:
            raise _UnusableCertificates(error) from None
        # Python 3.13 turned this on. It refuses many private authorities that gRPC accepts.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context

    def _judge(self, answer: Answer) -> Outcome:
        problems, code = self._problems, answer.status
        kind, body = answer.headers.get_content_type(), _decoded_body(answer)
        if kind.startswith("application/grpc") or (code < 300 and _is_web_page(kind, body)):
            return Retry(problems.wrong_protocol())
        if code < 300:
            read = (
                _json_partial_success if kind == "application/json" else responses.partial_success
            )
            return problems.partial_success(*read(body))
        if code < 400:
            advice = "that redirect cannot be followed, so set the endpoint to the final address"
            return Retry(problems.answered(f"HTTP {code}", "", advice))
        text = (
            responses.status_message(body) if kind == _PROTOBUF else body.decode(errors="replace")
        )
        # Go's and nginx's words for a request that never reached the receiver.
        if "HTTP request to an HTTPS server" in text or "sent to HTTPS port" in text:
            return Retry(problems.expects_tls())
        if code == 400 and "SSL certificate" in text:
            return Retry(problems.wants_client_certificate())
        detail = "" if _is_web_page(kind, body) else text
        after_s = _retry_after_s(answer.headers.get("retry-after", ""))
        return problems.http_error(code, detail, after_s)

    def _explain(self, error: Exception) -> str:
        problems = self._problems
        if isinstance(error, ProxyError):
            return problems.proxy_failed(str(error))
        if isinstance(error, ConnectionRefusedError):
            return problems.nothing_listening()
        if isinstance(error, socket.gaierror):
            return problems.unknown_host()
        if isinstance(error, ssl.SSLCertVerificationError):
            if error.verify_code in _EXPIRED:
                return problems.expired()
            if error.verify_code in _WRONG_NAME:
                return problems.wrong_name()
            return problems.untrusted(error.verify_message)
        if isinstance(error, ConnectionError | ssl.SSLEOFError):
            return problems.hung_up()
        if isinstance(error, ssl.SSLError):
            if "ALERT" in str(error):
                return problems.wants_client_certificate()
            if "WRONG_VERSION_NUMBER" in str(error) or "RECORD_LAYER_FAILURE" in str(error):
                return problems.expects_plain_text()
        if isinstance(error, http.client.BadStatusLine):
            tls_alert = error.args[0].startswith("\x15\x03")
            return problems.expects_tls() if tls_alert else problems.wrong_protocol()
        return problems.unreachable(str(error))


def _redirect_target(url: SplitResult, answer: Answer) -> SplitResult | None:
    """Where a redirect leads, unless it is malformed or would give up TLS."""
    location = answer.headers.get("location", "").strip()
    if answer.status not in _REDIRECTS or not location or not location.isascii():
        return None
    try:
        target = urlsplit(urljoin(url.geturl(), location))
        return target if all(origin_of(target)) and target.scheme in (url.scheme, "https") else None
    except ValueError:
        return None


def _decoded_body(answer: Answer) -> bytes:
    if answer.headers.get("content-encoding", "").lower() != "gzip":
        return answer.body
    try:
        return zlib.decompressobj(wbits=31).decompress(answer.body, responses.MAX_RESPONSE_BYTES)
    except zlib.error:
        return b""


def _is_web_page(kind: str, body: bytes) -> bool:
    """A user interface or a login page, which answers 200 to anything."""
    return kind == "text/html" and body.lstrip().startswith(b"<")


def _json_partial_success(body: bytes) -> tuple[int, str]:
    try:
        partial = json.loads(body)["partialSuccess"]
        return int(partial.get("rejectedSpans", 0)), str(partial.get("errorMessage", ""))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return 0, ""


def _retry_after_s(value: str) -> float:
    try:
        if value.strip().replace(".", "", 1).isdecimal():
            return float(value)
        when = email.utils.parsedate_to_datetime(value)
        return when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
