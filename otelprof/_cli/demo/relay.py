"""Passes what the demo's receiver got on to the user's own backend."""

from collections.abc import Callable, Sequence
from contextlib import closing

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._core.destination import Destination
from otelprof._core.request import Request
from otelprof._otlp.decode import count_spans
from otelprof._otlp.delivery import Patience
from otelprof._otlp.exporter import open_exporter, open_transport
from otelprof._otlp.transports.outcome import Accepted

_RETRY_TIMEOUT_S = 5.0


def relay_traces(
    requests: Sequence[ExportTraceServiceRequest],
    destination: Destination,
    say: Callable[[str], None],
) -> tuple[int, str | None]:
    """How many spans were accepted, and why the others were not."""
    patience = Patience(_RETRY_TIMEOUT_S, say)
    sent, problem = 0, None
    with closing(open_exporter(destination)) as exporter:
        for message in requests:
            request = Request(message.SerializeToString(), count_spans(message))
            receipt = exporter.deliver(request, patience)
            sent += receipt.sent
            if receipt.unsent or receipt.rejected:
                problem = receipt.problem or "no reason was given"
            if receipt.unsent:
                break
            patience.progressed()
    return sent, problem


def relay_metrics(
    requests: Sequence[ExportMetricsServiceRequest], destination: Destination
) -> bool:
    """Whether they were taken. Jaeger and Tempo take none, so a refusal is no failure."""
    if destination.exporter != "otlp" or not requests:
        return False
    with closing(open_transport(destination)) as transport:
        bodies = (Request(message.SerializeToString(), 0) for message in requests)
        return all(isinstance(transport.send(body), Accepted) for body in bodies)
