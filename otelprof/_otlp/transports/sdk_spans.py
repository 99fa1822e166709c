"""An encoded request as the SDK's `ReadableSpan` objects."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otelprof._core.request import Request
from otelprof._otlp.decode import attributes_of

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def readable_spans(request: Request) -> list[ReadableSpan]:
    spans: list[ReadableSpan] = []
    for group in ExportTraceServiceRequest.FromString(request.body).resource_spans:
        resource = Resource(attributes_of(group.resource.attributes), group.schema_url)
        for scoped in group.scope_spans:
            scope = InstrumentationScope(scoped.scope.name, scoped.scope.version, scoped.schema_url)
            spans += (_readable(span, resource, scope) for span in scoped.spans)
    return spans


def _context(trace_id: bytes, span_id: bytes, is_remote: bool = False) -> SpanContext:
    return SpanContext(
        int.from_bytes(trace_id, "big"), int.from_bytes(span_id, "big"), is_remote, _SAMPLED
    )


def _readable(span: Span, resource: Resource, scope: InstrumentationScope) -> ReadableSpan:
    code = StatusCode(span.status.code)
    return ReadableSpan(
        name=span.name,
        context=_context(span.trace_id, span.span_id),
        parent=_context(span.trace_id, span.parent_span_id) if span.parent_span_id else None,
        resource=resource,
        attributes=attributes_of(span.attributes),
        events=[
            Event(event.name, attributes_of(event.attributes), event.time_unix_nano)
            for event in span.events
        ],
        links=[
            Link(_context(link.trace_id, link.span_id, True), attributes_of(link.attributes))
            for link in span.links
        ],
        # OTLP counts kinds from UNSPECIFIED, and the SDK from INTERNAL.
        kind=SpanKind(max(span.kind - 1, 0)),
        status=Status(code, span.status.message if code is StatusCode.ERROR else None),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=scope,
    )
