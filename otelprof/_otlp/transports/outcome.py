"""What every transport offers the exporter."""

from typing import Protocol

from msgspec import Struct

from otelprof._core.request import Request


class Accepted(Struct, frozen=True):
    """The receiver took the request, but for `rejected` of its spans."""

    rejected: int = 0
    problem: str | None = None


class Retry(Struct, frozen=True):
    """Keep the data. `after_s` is how long the receiver asked us to stay away."""

    problem: str
    after_s: float = 0.0
    timed_out: bool = False


class TooLarge(Struct, frozen=True):
    problem: str


class Refused(Struct, frozen=True):
    """The receiver will not take this request. With either flag, the spans are not at fault."""

    problem: str
    # The receiver does not take this signal at all.
    unsupported: bool = False
    # It did not accept our credentials.
    unauthorized: bool = False


Outcome = Accepted | Retry | TooLarge | Refused


class Transport(Protocol):
    def send(self, request: Request) -> Outcome: ...

    def close(self) -> None: ...
