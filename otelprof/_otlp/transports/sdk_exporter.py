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

from opentelemetry.sdk.trace.export import SpanExportResult

from otelprof._core.destination import Destination
from otelprof._core.request import Request
from otelprof._otlp.transports.outcome import Accepted, Outcome, Retry
from otelprof._otlp.transports.problems import Problems
from otelprof._otlp.transports.sdk_spans import readable_spans

_CONSOLE = "opentelemetry.sdk.trace.export:ConsoleSpanExporter"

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
            result = self._exporter.export(readable_spans(request))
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
