"""The unit of delivery, and what became of one."""

from msgspec import Struct


class Request(Struct, frozen=True):
    """An encoded `ExportTraceServiceRequest`, and the number of spans in it."""

    body: bytes
    spans: int


class ExportResult(Struct, frozen=True):
    """What became of a request: sent + rejected + unsent.spans == request.spans.

    `problem` says why spans were rejected or are unsent. With neither, it is a warning.
    """

    sent: int
    rejected: int
    unsent: Request | None
    problem: str | None
