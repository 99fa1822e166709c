"""The `none` exporter."""

from otelprof._ship.request import Request
from otelprof._ship.transports.outcome import Accepted, Outcome


class DiscardTransport:
    def send(self, request: Request) -> Outcome:
        return Accepted()

    def close(self) -> None:
        return None
