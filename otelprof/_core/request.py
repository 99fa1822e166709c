"""The unit of delivery."""

from msgspec import Struct


class Request(Struct, frozen=True):
    """An encoded `ExportTraceServiceRequest`, and the number of spans in it."""

    body: bytes
    spans: int
