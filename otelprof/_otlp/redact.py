"""Takes passwords and operators' values out of a request that was stored with them."""

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otelprof._core import attributes as names
from otelprof._core.request import Request
from otelprof._core.secrets import mask_passwords
from otelprof._otlp.decode import attributes_of, scopes_of
from otelprof._read.arguments import POSITIONAL, describes_call

_VALUES = (names.ARGS_PREFIX + POSITIONAL).encode()
_MESSAGES = (names.EXCEPTION_MESSAGE, names.EXCEPTION_STACK)


def redact(request: Request, record_values: bool) -> Request:
    """Most requests hold neither a URL nor a value, and are not even parsed."""
    has_values = not record_values and _VALUES in request.body
    if not (has_values or b"://" in request.body):
        return request
    try:
        message = ExportTraceServiceRequest.FromString(request.body)
    except DecodeError:
        return request
    for scope in scopes_of(message):
        for span in scope.spans:
            _mask(span)
            if has_values and attributes_of(span.attributes).get(names.KIND) in ("op", "range"):
                _remove_values(span)
    return Request(message.SerializeToString(), request.spans)


def _mask(span: Span) -> None:
    if span.status.message:
        span.status.message = mask_passwords(span.status.message)
    items: list[Span | Span.Event] = [span, *span.events]
    for item in items:
        item.name = mask_passwords(item.name, may_be_cut=False)
        for pair in item.attributes:
            for value in (pair.value, *pair.value.array_value.values):
                if text := value.string_value:
                    value.string_value = mask_passwords(text, may_be_cut=pair.key in _MESSAGES)


def _remove_values(span: Span) -> None:
    for index in reversed(range(len(span.attributes))):
        before, _, field = span.attributes[index].key.partition(names.ARGS_PREFIX)
        if field and not before and not describes_call(field):
            del span.attributes[index]
