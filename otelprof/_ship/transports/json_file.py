"""OTLP JSON lines in a file."""

import os

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._ship.otlp_json import JsonLinesFile
from otelprof._ship.request import Request
from otelprof._ship.transports.outcome import Accepted, Outcome, Retry


class FileTransport:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = JsonLinesFile(path)

    def send(self, request: Request) -> Outcome:
        try:
            self._file.write(ExportTraceServiceRequest.FromString(request.body))
        except OSError as error:
            return Retry(f"cannot write {self._file.name}: {error.strerror}")
        return Accepted()

    def close(self) -> None:
        self._file.close()
