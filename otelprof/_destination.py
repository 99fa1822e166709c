"""Where a signal goes, from the settings and the standard `OTEL_*` exporter variables.

The job calls this at start-up to check them, so it imports nothing heavy.
"""

import base64
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from otelprof._errors import UsageError
from otelprof._guard import warn_once
from otelprof._settings import Settings, parse_pairs

Signal = Literal["traces", "metrics"]
Protocol = Literal["grpc", "http/protobuf"]

GRPC_PORT = 4317
HTTP_PORT = 4318
# Stands for "no limit": sockets and timers need a finite number.
_LONGEST_TIMEOUT_S = 86_400.0
_PREFIX = "OTEL_EXPORTER_OTLP_"
_SIGNAL_PATH = re.compile(r"/v1/(traces|metrics)/?$")
_HOST = re.compile(r"[\w:%-]{1,63}(\.[\w-]{1,63})*\.?")
_URL_SAFE = "/%:@!$&'()*+,;=?~"


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Checked values. Only `headers`, `query` and `url` can hold a secret."""

    signal: Signal = "traces"
    exporter: str = "otlp"
    protocol: Protocol = "grpc"
    endpoint: str = f"http://localhost:{GRPC_PORT}"
    query: str = field(default="", repr=False)
    # Names are in lower case. A user and password in the URL become `authorization`.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout_s: float = 10.0
    gzip: bool = False
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    # The setting or variable behind each field that is not a default.
    sources: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def tls(self) -> bool:
        return self.endpoint.startswith("https:")

    @property
    def url(self) -> str:
        """The URL to post to. Print `endpoint` instead."""
        return f"{self.endpoint}?{self.query}" if self.query else self.endpoint


class _Choice(NamedTuple):
    """A value, and the setting or variable that it came from."""

    value: str
    source: str

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.source}={self.value!r}: {problem}")


class _Sources:
    """Finds a value: the setting, else the signal's variable, else the general variable."""

    def __init__(self, settings: Settings, signal: Signal, environ: Mapping[str, str]) -> None:
        self.settings = settings
        self.signal = signal
        self.used: dict[str, str] = {}
        self._environ = environ

    def variable(self, name: str) -> _Choice | None:
        value = self._environ.get(name, "").strip()
        return _Choice(value, name) if value else None

    def find(self, name: str) -> _Choice | None:
        own = f"{_PREFIX}{self.signal.upper()}_"
        specific = self.variable(own + name.upper())
        setting = self._setting(name)
        if self.signal == "metrics" and self.variable(own + "ENDPOINT"):
            # Metrics have a receiver of their own, which must not get another one's headers.
            found = specific or (None if self.settings.endpoint else setting)
        else:
            found = setting or specific
        found = found or self.variable(_PREFIX + name.upper())
        if found:
            self.used[name] = found.source
        return found

    def _setting(self, name: str) -> _Choice | None:
        value = getattr(self.settings, name, None)
        if isinstance(value, dict):
            value = ",".join(
                "=".join(quote(text, safe="", errors="replace") for text in pair)
                for pair in value.items()
            )
        return None if value is None else _Choice(value.strip(), name)


def resolve_destination(
    settings: Settings, signal: Signal = "traces", environ: Mapping[str, str] = os.environ
) -> Destination:
    sources = _Sources(settings, signal, environ)
    endpoint = sources.find("endpoint")
    exporter = _span_exporter(sources) if signal == "traces" else _metric_exporter(sources)
    if exporter != "otlp":
        timeout_s = _timeout_s(sources.find("timeout"))
        return Destination(
            signal=signal, exporter=exporter, timeout_s=timeout_s, sources=sources.used
        )

    url = _parse_url(endpoint) if endpoint else None
    protocol = _protocol(sources.find("protocol"), url)
    if endpoint is None or url is None:
        url = urlsplit(f"http://localhost:{GRPC_PORT if protocol == 'grpc' else HTTP_PORT}")
        endpoint = _Choice(url.geturl(), "default")
    scheme = url.scheme or _implied_scheme(sources, endpoint, url, protocol)
    path = "" if protocol == "grpc" else _http_path(endpoint, url, signal)
    certificate, client_certificate, client_key = (
        _certificates(sources) if scheme == "https" else (None, None, None)
    )
    return Destination(
        signal=signal,
        protocol=protocol,
        endpoint=f"{scheme}://{url.netloc.rpartition('@')[2]}{path}",
        query="" if protocol == "grpc" else quote(url.query, safe=_URL_SAFE),
        headers=_credentials(url) | _headers(sources.find("headers"), protocol),
        timeout_s=_timeout_s(sources.find("timeout")),
        gzip=_gzip(sources.find("compression")),
        certificate=certificate,
        client_certificate=client_certificate,
        client_key=client_key,
        sources=sources.used,
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _span_exporter(sources: _Sources) -> str:
    if sources.settings.exporter:
        sources.used["exporter"] = "exporter"
        return sources.settings.exporter
    choice = sources.variable("OTEL_TRACES_EXPORTER")
    if choice is None:
        return "otlp"
    sources.used["exporter"] = choice.source
    return _known_exporter(choice, "; for any other, set OTELPROF_EXPORTER to module:factory")


def _metric_exporter(sources: _Sources) -> str:
    if choice := sources.variable("OTEL_METRICS_EXPORTER"):
        sources.used["exporter"] = choice.source
        if choice.value.lower() == "prometheus":
            # Valid, and meant for the job's own SDK.
            warn_once(choice.source, f"{choice.source}=prometheus: otelprof sends no metrics")
            return "none"
        return _known_exporter(choice, "")
    if sources.settings.exporter == "none":
        sources.used["exporter"] = "exporter"
        return "none"
    return (
        "otlp"
        if sources.find("endpoint") or _span_exporter(sources) in ("otlp", "none")
        else "none"
    )


def _known_exporter(choice: _Choice, advice: str) -> str:
    listed = [name.strip().lower() for name in choice.value.split(",")]
    for name in ("otlp", "console", "none"):
        if name in listed:
            return name
    raise choice.error(f"expected otlp, console or none{advice}")


def _parse_url(endpoint: _Choice) -> SplitResult:
    """Errors never quote the URL: in a malformed one, any part may be the password."""
    text = endpoint.value
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        if url.scheme not in ("", "http", "https"):
            problem = "the scheme must be http or https, also for gRPC"
        elif "@" in url.path + url.fragment or ("@" in url.query and "=" not in url.query):
            problem = "percent-encode any / ? # or @ in its password or path"
        elif not _HOST.fullmatch(url.hostname or "") or not url.netloc.rpartition("@")[2].isascii():
            problem = "it has no valid host name"
        elif not text.isprintable():
            problem = "it holds a control character"
        elif url.port == 0:
            problem = "its port is 0"
        else:
            return url
    except ValueError:
        problem = "its host or port is not valid"
    raise UsageError(f"{endpoint.source} is not a URL such as http://localhost:4317: {problem}")


def _protocol(choice: _Choice | None, url: SplitResult | None) -> Protocol:
    if choice is None:
        looks_http = url is not None and (url.port == HTTP_PORT or _SIGNAL_PATH.search(url.path))
        return "http/protobuf" if looks_http else "grpc"
    name = choice.value.lower()
    if name not in ("grpc", "http", "http/protobuf", "http/json"):
        raise choice.error("expected grpc or http/protobuf")
    if name == "http/json":
        warn_once("http/json", f"{choice.source}=http/json: otelprof sends http/protobuf instead")
    return "grpc" if name == "grpc" else "http/protobuf"


def _implied_scheme(
    sources: _Sources, endpoint: _Choice, url: SplitResult, protocol: Protocol
) -> str:
    if protocol == "grpc" and (insecure := sources.find("insecure")):
        return "http" if insecure.value.lower() == "true" else "https"
    if sources.find("certificate") or sources.find("client_certificate"):
        return "https"
    # The standard variables default to TLS. Our own setting spares `localhost:4317` that.
    if is_loopback(url.hostname or "") and (protocol != "grpc" or endpoint.source == "endpoint"):
        return "http"
    if protocol == "grpc":
        return "https"
    raise UsageError(f"{endpoint.source} must start with http:// or https://")


def _http_path(endpoint: _Choice, url: SplitResult, signal: Signal) -> str:
    path = quote(url.path, safe=_URL_SAFE)
    if endpoint.source == f"{_PREFIX}{signal.upper()}_ENDPOINT":
        return path or "/"
    return f"{_SIGNAL_PATH.sub('', path).rstrip('/')}/v1/{signal}"


def basic_authorization(url: SplitResult) -> str | None:
    """The header value for a URL's user and password."""
    if not (url.username or url.password):
        return None
    pair = unquote_to_bytes(f"{url.username or ''}:{url.password or ''}")
    return f"Basic {base64.b64encode(pair).decode()}"


def _credentials(url: SplitResult) -> dict[str, str]:
    authorization = basic_authorization(url)
    return {"authorization": authorization} if authorization else {}


def _headers(choice: _Choice | None, protocol: Protocol) -> dict[str, str]:
    """Errors name a header by its position: a mistyped name can hold the secret."""
    if choice is None or not choice.value:
        return {}
    try:
        pairs = parse_pairs(choice.value)
    except ValueError as error:
        raise UsageError(f"{choice.source}: {error}") from None
    name_pattern = r"[0-9a-z_.-]+" if protocol == "grpc" else r"[0-9a-z_.!#$%&'*+^`|~-]+"
    for number, (name, value) in enumerate(pairs.items(), 1):
        if not re.fullmatch(name_pattern, name.lower()):
            problem = "has a name that is not valid; write name=value, not name: value"
        elif not value.isprintable():
            problem = "has a line break or another control character in its value"
        elif protocol == "grpc" and not value.isascii():
            problem = "has a value that is not ASCII, which gRPC cannot send"
        else:
            continue
        raise UsageError(f"{choice.source}: header {number} {problem}")
    return {name.lower(): value.strip() for name, value in pairs.items()}


def _timeout_s(choice: _Choice | None) -> float:
    if choice is None:
        return Destination.timeout_s
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", choice.value):
        raise choice.error("expected milliseconds, such as 10000, or 0 for no limit")
    milliseconds = float(choice.value)
    if 0 < milliseconds < 100:
        warn_once(
            choice.source,
            f"{choice.source}={choice.value} is in milliseconds, so requests will time out. "
            f"For {milliseconds:g} seconds, set it to {milliseconds * 1000:.0f}",
        )
    return min(milliseconds / 1000, _LONGEST_TIMEOUT_S) or _LONGEST_TIMEOUT_S


def _gzip(choice: _Choice | None) -> bool:
    if choice and choice.value.lower() not in ("gzip", "none"):
        raise choice.error("expected gzip or none")
    return choice is not None and choice.value.lower() == "gzip"


def _certificates(sources: _Sources) -> tuple[str | None, str | None, str | None]:
    certificate, key = sources.find("client_certificate"), sources.find("client_key")
    if key and not certificate:
        raise UsageError(f"{key.source} is set, so {_PREFIX}CLIENT_CERTIFICATE must be too")
    return (
        _pem_path(sources.find("certificate"), "CERTIFICATE"),
        _pem_path(certificate, "CERTIFICATE"),
        # One file may hold both.
        _pem_path(
            key or certificate, "PRIVATE KEY", f"; set {_PREFIX}CLIENT_KEY to the key's file"
        ),
    )


def _pem_path(choice: _Choice | None, label: str, advice: str = "") -> str | None:
    if choice is None:
        return None
    if "-----BEGIN" in choice.value:
        raise UsageError(f"{choice.source} must be the path of a PEM file, not its content")
    try:
        with open(choice.value, "rb") as file:
            content = file.read(1 << 22)
    except OSError as error:
        raise choice.error(f"cannot read it: {error.strerror}") from None
    if f"{label}-----".encode() not in content:
        raise choice.error(f"it holds no PEM {label.lower()}{advice}")
    if label == "PRIVATE KEY" and re.search(rb"BEGIN ENCRYPTED|,ENCRYPTED", content):
        raise choice.error("the key has a password; give one that has none")
    return os.path.abspath(choice.value)
