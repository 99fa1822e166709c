"""Any OpenTelemetry SDK `SpanExporter`, built by `module:factory`."""

import concurrent.futures
import contextlib
import functools
import importlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otelprof._core.destination import Destination
from otelprof._core.request import Request
from otelprof._otlp.decode import attributes_of
from otelprof._otlp.transports.outcome import Accepted, Outcome, Retry
from otelprof._otlp.transports.problems import Problems

_CONSOLE = "opentelemetry.sdk.trace.export:ConsoleSpanExporter"
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)

_Result = concurrent.futures.Future[Outcome]


class SdkTransport:
    """The user's code runs on one daemon thread, so that it can hang without holding us."""

    def __init__(self, destination: Destination) -> None:
        self._name = destination.exporter
        self._timeout_s = destination.timeout_s
        self._quote = Problems(destination).quote
        self._exporter: Any = None
        self._unfinished: tuple[Request, _Result] | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="otelprof-exporter", daemon=True)
        self._thread.start()

    def send(self, request: Request) -> Outcome:
        try:
            if self._unfinished:
                earlier, result = self._unfinished
                outcome = result.result(self._timeout_s)
                self._unfinished = None
                if earlier == request:
                    return outcome
            result = _Result()
            self._unfinished = request, result
            self._calls.put(lambda: result.set_result(self._export(request)))
            outcome = result.result(self._timeout_s)
        except concurrent.futures.TimeoutError:
            return Retry(f"the exporter {self._name} has not returned after {self._timeout_s:g} s")
        self._unfinished = None
        return outcome

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(0 if self._unfinished else self._timeout_s)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
        if self._exporter is not None:
            with contextlib.suppress(Exception):
                self._exporter.shutdown()

    def _export(self, request: Request) -> Outcome:
        doing = "could not be imported"
        try:
            if self._exporter is None:
                factory = _import(_CONSOLE if self._name == "console" else self._name)
                doing = "could not be built"
                self._exporter = self._build(factory)
            doing = "raised"
            result = self._exporter.export(_readable_spans(request))
        except BaseException as error:  # `sys.exit` in the user's code too
            cause = self._quote(f"{type(error).__name__}: {error}")
            return Retry(f"the exporter {self._name} {doing}: {cause}")
        if result is SpanExportResult.FAILURE:
            return Retry(f"the exporter {self._name} returned FAILURE")
        return Accepted()

    def _build(self, factory: Any) -> Any:
        # The console exporter's default is the stream of the moment it was imported.
        exporter = factory(out=sys.stdout) if self._name == "console" else factory()
        if not callable(getattr(exporter, "export", None)):
            raise TypeError(f"it returned {type(exporter).__name__}, not a SpanExporter")
        return exporter


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    # A console script, unlike `python`, does not look in the current folder.
    with contextlib.suppress(OSError):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))


def _readable_spans(request: Request) -> list[ReadableSpan]:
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
