"""Takes operator detail out of encoded requests, when the spool has no room for it."""

from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otelprof._core import attributes as names
from otelprof._core.request import Request
from otelprof._otlp.decode import count_spans, scopes_of

_KEPT_KINDS = ("step", "rank", "range", "stall")


def thin(batch: Iterable[Request]) -> Iterator[Request]:
    """Each request with only its steps and ranges, which move up to the nearest kept ancestor."""
    ancestors: dict[bytes, bytes] = {}
    for request in batch:
        try:
            message = ExportTraceServiceRequest.FromString(request.body)
        except DecodeError:
            yield Request(b"", 0)
            continue
        for scope in scopes_of(message):
            kept = []
            for span in scope.spans:
                parent = ancestors.get(span.parent_span_id, span.parent_span_id)
                if _is_kept(span):
                    span.parent_span_id = parent
                    kept.append(Span.FromString(span.SerializeToString()))
                else:
                    ancestors[span.span_id] = parent
            del scope.spans[:]
            scope.spans.extend(kept)
        yield Request(message.SerializeToString(), count_spans(message))


def _is_kept(span: Span) -> bool:
    kinds = (pair.value.string_value for pair in span.attributes if pair.key == names.KIND)
    return next(kinds, "range") in _KEPT_KINDS
