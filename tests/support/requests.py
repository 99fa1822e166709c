"""Encoded requests for tests of delivery."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._core.request import Request


def make_message(count, padding=lambda index: 0, resources=1):
    """A root and its children, named `span 0`, `span 1` and so on."""
    message = ExportTraceServiceRequest()
    for index in range(count):
        if len(message.resource_spans) <= index * resources // count:
            group = message.resource_spans.add()
            rank = len(message.resource_spans) - 1
            group.resource.attributes.add(key="otelprof.rank").value.int_value = rank
            scope = group.scope_spans.add(scope={"name": "otelprof", "version": "1"})
        span = scope.spans.add(
            name=f"span {index}",
            trace_id=b"\xab" * 16,
            span_id=(index + 1).to_bytes(8, "big"),
            parent_span_id=(1).to_bytes(8, "big") if index else b"",
            kind=1,
            start_time_unix_nano=1_700_000_000_000_000_001,
            end_time_unix_nano=1_700_000_000_000_000_002 + index,
        )
        span.attributes.add(key="otelprof.step").value.int_value = 7
        if size := padding(index):
            span.attributes.add(key="padding").value.string_value = "x" * size
    return message


def make_request(count, **options):
    return Request(make_message(count, **options).SerializeToString(), count)
