"""Read what a receiver sent back. A malformed answer counts as one that says nothing."""

from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from otelprof._otlp.otlp_json import from_json

MAX_RESPONSE_BYTES = 4 << 20


def partial_success(response: bytes, as_json: bool = False) -> tuple[int, str]:
    kind = ExportTraceServiceResponse
    try:
        message = from_json(response, kind) if as_json else kind.FromString(response)
    except (DecodeError, ValueError):
        return 0, ""
    return message.partial_success.rejected_spans, message.partial_success.error_message


def status_message(status: bytes) -> str:
    try:
        return str(Status.FromString(status).message)
    except DecodeError:
        return ""


def retry_delay_s(status: bytes | None, retry_info: bytes | None) -> float | None:
    """The delay in a `RetryInfo`, found alone or among a `Status`'s details."""
    try:
        for detail in Status.FromString(status or b"").details:
            if detail.Is(RetryInfo.DESCRIPTOR):
                retry_info = detail.value
        if retry_info is None:
            return None
        delay = RetryInfo.FromString(retry_info).retry_delay
    except DecodeError:
        return None
    return float(delay.seconds + delay.nanos / 1e9)
