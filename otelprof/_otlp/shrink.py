"""Makes requests smaller, for a receiver that finds them too large or a spool with no room."""

from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otelprof._core import attributes as names
from otelprof._core.request import Request
from otelprof._otlp.decode import count_spans, scopes_of

_KEPT_ATTRIBUTE_BYTES = 256
_KEPT_ATTRIBUTES = 32
_KEPT_CHARACTERS = 256
_KEPT_KINDS = ("step", "rank", "range", "stall", "pause")


def halve(request: Request) -> tuple[Request, Request]:
    """Two requests with the same spans in the same order."""
    middle = request.spans // 2
    return _part(request, 0, middle), _part(request, middle, request.spans)


def join(requests: Sequence[Request]) -> Request:
    # Protobuf reads concatenated messages as one.
    return Request(b"".join(part.body for part in requests), sum(part.spans for part in requests))


def _part(request: Request, start: int, stop: int) -> Request:
    message = ExportTraceServiceRequest.FromString(request.body)
    seen = 0
    for scope in scopes_of(message):
        count = len(scope.spans)
        del scope.spans[max(stop - seen, 0) :]
        del scope.spans[: max(start - seen, 0)]
        seen += count
    groups = message.resource_spans
    for index in reversed(range(len(groups))):
        if not any(scope.spans for scope in groups[index].scope_spans):
            del groups[index]
    return Request(message.SerializeToString(), stop - start)


def strip(request: Request) -> Request:
    """The same spans with no events or large attributes. Each span counts what it lost."""
    message = ExportTraceServiceRequest.FromString(request.body)
    for scope in scopes_of(message):
        for span in scope.spans:
            small = [pair for pair in span.attributes if pair.ByteSize() <= _KEPT_ATTRIBUTE_BYTES]
            small.sort(key=lambda pair: not pair.key.startswith("otelprof."))
            kept = {pair.key for pair in small[:_KEPT_ATTRIBUTES]}
            for index in reversed(range(len(span.attributes))):
                if span.attributes[index].key not in kept:
                    del span.attributes[index]
                    span.dropped_attributes_count += 1
            span.dropped_events_count += len(span.events)
            del span.events[:]
            span.name = span.name[:_KEPT_CHARACTERS]
            if span.status.message:
                span.status.message = span.status.message[:_KEPT_CHARACTERS]
    return Request(message.SerializeToString(), request.spans)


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
