"""Gets one request to its receiver by OTLP's rules: backoff, throttling and splitting."""

import contextlib
import math
import random
from collections.abc import Callable

from google.protobuf.message import DecodeError

from otelprof._core.destination import Destination
from otelprof._core.limits import unset_bad_limits
from otelprof._core.request import ExportResult, Request
from otelprof._otlp import shrink
from otelprof._otlp.transports.outcome import Accepted, Outcome, Refused, Retry, Transport

FIRST_DELAY_S = 0.1
MAX_DELAY_S = 5.0
MAX_THROTTLE_S = 60.0
# The most spans that the SDK's own batch processor hands to an exporter.
_SDK_BATCH = 512
# After this many accepted requests a learnt size limit grows, in case it was a passing fault.
_PROBE_AFTER = 64
# After this many lone spans in a row were "too large", size is not the receiver's reason.
_HOPELESS_AFTER = 8
# A timeout is not blamed on the size of a request this small.
_QUICK_BYTES = 64 << 10


class _SizeLimit:
    """The request size that the receiver is thought to accept."""

    def __init__(self) -> None:
        self.bytes = math.inf
        self._accepted = 0

    def refused(self, size: int) -> None:
        # Above a half, so that both halves of that request usually fit.
        self.bytes = min(self.bytes, size * 2 / 3)
        self._accepted = 0

    def accepted(self) -> None:
        self._accepted += 1
        if self._accepted % _PROBE_AFTER == 0:
            self.bytes *= 1.5


class Exporter:
    """For one thread at a time."""

    def __init__(self, transport: Transport, max_spans: float = math.inf) -> None:
        # Whether the latest attempt was refused for its credentials or its path.
        self.denied = False
        self._transport = transport
        self._max_spans = max_spans
        self._limit = _SizeLimit()
        self._delay_s = FIRST_DELAY_S
        # Our own generator: a seeded global one would make all ranks retry together.
        self._random = random.Random()

    def deliver(self, request: Request, keep_trying: Callable[[str, float], bool]) -> ExportResult:
        """Send until every span is accepted or refused, or `keep_trying` returns False.

        `keep_trying(problem, delay_s)` is called after a retryable failure, and does the waiting.
        A refusal of the credentials or of the path is no verdict on the spans, so it is retried
        too, slowly.
        """
        waiting = [request]  # A stack: parents stay ahead of their children.
        sent = rejected = lone_refusals = 0
        loss = warning = None
        while waiting:
            piece = waiting.pop()
            oversized = len(piece.body) > self._limit.bytes or piece.spans > self._max_spans
            if oversized and (smaller := _halves(piece)):
                waiting += smaller
                continue
            outcome = self._send(piece)
            self.denied = False
            if isinstance(outcome, Refused) and (outcome.unauthorized or outcome.unsupported):
                self.denied = True
                # Someone has to mend this, and quick retries can get an account locked.
                outcome, self._delay_s = Retry(outcome.problem), MAX_DELAY_S
            if isinstance(outcome, Retry):
                waiting.append(piece)
                if outcome.timed_out and len(piece.body) > _QUICK_BYTES:
                    # On a slow link, the same request would never get through.
                    self._limit.refused(len(piece.body))
                delay_s = self._next_delay_s(outcome.after_s)
                if keep_trying(outcome.problem, delay_s):
                    continue
                return ExportResult(sent, rejected, shrink.join(waiting[::-1]), outcome.problem)
            self._delay_s = FIRST_DELAY_S
            if isinstance(outcome, Accepted):
                self._limit.accepted()
                lone_refusals = 0
                lost = min(outcome.rejected, piece.spans)
                sent, rejected = sent + piece.spans - lost, rejected + lost
                if lost:
                    loss = outcome.problem
                else:
                    warning = outcome.problem or warning
            elif isinstance(outcome, Refused):
                rejected, loss = rejected + piece.spans, outcome.problem
            elif smaller := _halves(piece):
                self._limit.refused(len(piece.body))
                waiting += smaller
            elif stripped := _stripped(piece):
                warning = f"a span went without its events and large attributes: {outcome.problem}"
                waiting.append(stripped)
            else:
                rejected, loss = rejected + piece.spans, outcome.problem
                lone_refusals += 1
                if lone_refusals == _HOPELESS_AFTER:
                    self._limit = _SizeLimit()
                    return ExportResult(sent, request.spans - sent, None, loss)
        return ExportResult(sent, rejected, None, loss or warning)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._transport.close()

    def _send(self, request: Request) -> Outcome:
        try:
            return self._transport.send(request)
        except DecodeError:
            return Refused("a stored request is damaged")
        except Exception as error:
            # Only the type: a library's message may quote a header.
            return Retry(f"sending failed with {type(error).__name__}")

    def _next_delay_s(self, throttle_s: float) -> float:
        backoff_s = self._delay_s * self._random.uniform(0.5, 1)
        self._delay_s = min(self._delay_s * 2, MAX_DELAY_S)
        if throttle_s <= 0:
            return backoff_s
        return max(backoff_s, min(throttle_s * self._random.uniform(1, 1.2), MAX_THROTTLE_S))


def _halves(request: Request) -> list[Request]:
    """Second half first, for the stack. Empty if the request cannot be split."""
    with contextlib.suppress(DecodeError):
        if request.spans > 1:
            return list(reversed(shrink.halve(request)))
    return []


def _stripped(request: Request) -> Request | None:
    """A lone span without its bulk, so that its children keep their parent."""
    with contextlib.suppress(DecodeError):
        stripped = shrink.strip(request)
        if len(stripped.body) < len(request.body):
            return stripped
    return None


class _Discard:
    def send(self, request: Request) -> Outcome:
        return Accepted()

    def close(self) -> None:
        return None


def open_transport(destination: Destination) -> Transport:
    """Connects at the first request. Imports only what it uses: grpc is slow to load."""
    if destination.exporter == "none":
        return _Discard()
    if destination.exporter != "otlp":
        unset_bad_limits()
        from otelprof._otlp.transports.sdk_exporter import SdkTransport

        return SdkTransport(destination)
    if destination.protocol == "grpc":
        from otelprof._otlp.transports.otlp_grpc import GrpcTransport

        return GrpcTransport(destination)
    from otelprof._otlp.transports.otlp_http import HttpTransport

    return HttpTransport(destination)


def open_exporter(destination: Destination) -> Exporter:
    takes_bytes = destination.exporter in ("otlp", "none")
    return Exporter(open_transport(destination), math.inf if takes_bytes else _SDK_BATCH)
