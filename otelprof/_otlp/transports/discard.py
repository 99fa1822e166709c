"""The `none` exporter."""

from otelprof._core.request import Request
from otelprof._otlp.transports.outcome import Accepted, Outcome


class DiscardTransport:
    def send(self, request: Request) -> Outcome:
        return Accepted()

    def close(self) -> None:
        return None
