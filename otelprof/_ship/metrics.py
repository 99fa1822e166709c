"""Exports the metrics of all the ranks that a process ships, on a thread of its own.

The SDK aggregates and the OTLP exporter's encoder makes the bytes. They leave by the transport
that spans use: the stock exporter cannot say why it failed, so it would log an error every minute
against a backend that takes no metrics.
"""

import math
import os
import threading
import time
from collections.abc import Sequence

from otelprof._destination import Destination
from otelprof._guard import guard, log, warn, warn_once
from otelprof._identity import Identity, resource_of
from otelprof._model import Attributes
from otelprof._ship.courier import open_transport
from otelprof._ship.job_metrics import JobMetrics, start_at_zero
from otelprof._ship.request import Request
from otelprof._ship.transports.outcome import Accepted, Refused, Retry, Transport

_DEFAULT_INTERVAL_S = 60.0
_SHORTEST_INTERVAL_S = 0.1
_LONGEST_INTERVAL_S = 86_400.0
# A rate needs two samples, so the first comes early.
_FIRST_EXPORT_S = 5.0
_UNSUPPORTED_PAUSE_S = 600.0
# A rank's export is some tens of kilobytes.
_JOBS_PER_REQUEST = 16


class MetricsHub:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._interval_s = export_interval_s()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._jobs: list[JobMetrics] = []
        self._due = math.inf
        self._closing = False
        self._thread: threading.Thread | None = None
        # Only the thread uses these.
        self._transport: Transport | None = None
        self._silent_until = 0.0
        self._said_unsupported = False
        self._failing = False

    def job(self, identity: Identity, resource: Attributes) -> JobMetrics:
        if self._destination.exporter != "none" and not self._closing:
            with guard("starting metrics"):
                return self._start_job(resource_of(identity, {}) + resource)
        return JobMetrics(None, self._wake.set)

    def close(self, timeout_s: float) -> None:
        """Export once more, and wait for that no longer than `timeout_s`."""
        with self._lock:
            jobs = list(self._jobs)
        for job in jobs:
            job.close()
        self._closing = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join(max(timeout_s, 0))

    def _start_job(self, resource: Attributes) -> JobMetrics:
        # The SDK is slow to load, and a shipper with metrics off does without it.
        from otelprof._ship.meters import Meters

        meters = Meters(resource)
        start_at_zero(meters)
        job = JobMetrics(meters, self._wake.set)
        with self._lock:
            self._jobs.append(job)
            first = time.monotonic() + min(self._interval_s, _FIRST_EXPORT_S)
            self._due = min(self._due, first)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="otelprof-metrics", daemon=True)
                thread.start()
                self._thread = thread
        self._wake.set()
        return job

    def _run(self) -> None:
        while self._jobs or not self._closing:
            self._wake.wait(min(max(self._due - time.monotonic(), 0), self._interval_s))
            self._wake.clear()
            jobs = self._take_due()
            for first in range(0, len(jobs), _JOBS_PER_REQUEST):
                self._export_and_retire(jobs[first : first + _JOBS_PER_REQUEST])
        if self._transport is not None:
            with guard("closing the metrics connection"):
                self._transport.close()

    def _take_due(self) -> list[JobMetrics]:
        with self._lock:
            if time.monotonic() < self._due:
                return [job for job in self._jobs if job.urgent or job.closing]
            self._due = time.monotonic() + self._interval_s
            return list(self._jobs)

    def _export_and_retire(self, jobs: Sequence[JobMetrics]) -> None:
        # Read before collecting: a job that closes later still has a last export to come.
        ending = [job for job in jobs if job.closing]
        for job in jobs:
            job.urgent = False
        try:
            if time.monotonic() >= self._silent_until:
                with guard("exporting metrics"):
                    self._export(jobs)
        finally:
            for job in ending:
                with self._lock:
                    self._jobs.remove(job)
                job.closed.set()

    def _export(self, jobs: Sequence[JobMetrics]) -> None:
        from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

        # Protobuf messages merge when joined. One by one, a rank's bad value costs only its own.
        bodies = []
        for job in jobs:
            with guard("collecting metrics"):
                if job.meters is None or (data := job.meters.collect()) is None:
                    continue
                if self._destination.exporter == "console":
                    print(data.to_json(indent=None), flush=True)
                else:
                    bodies.append(encode_metrics(data).SerializeToString())
        if bodies:
            self._send(Request(b"".join(bodies), len(bodies)))

    def _send(self, request: Request) -> None:
        """One attempt. Totals are cumulative, so the next export makes up for a lost one."""
        if self._transport is None:
            self._transport = open_transport(self._destination)
        outcome = self._transport.send(request)
        endpoint = self._destination.endpoint
        if isinstance(outcome, Accepted) and not outcome.rejected:
            self._failing = False
        elif isinstance(outcome, Refused) and outcome.unsupported:
            self._silent_until = time.monotonic() + _UNSUPPORTED_PAUSE_S
            if not self._said_unsupported:
                self._said_unsupported = True
                log.info("otelprof: %s takes no metrics, so only spans are sent", endpoint)
        else:
            if isinstance(outcome, Retry):
                self._silent_until = time.monotonic() + min(outcome.after_s, _UNSUPPORTED_PAUSE_S)
            if not self._failing:
                self._failing = True
                warn(f"metrics will have a gap until {endpoint} takes them: {outcome.problem}")


def export_interval_s() -> float:
    name = "OTEL_METRIC_EXPORT_INTERVAL"
    text = os.environ.get(name, "").strip()
    try:
        interval_s = float(text) / 1000 if text else _DEFAULT_INTERVAL_S
    except ValueError:
        interval_s = math.nan
    if not interval_s > 0:
        warn_once(name, f"{name}={text!r} is ignored: expected milliseconds, such as 60000")
        return _DEFAULT_INTERVAL_S
    if interval_s < _SHORTEST_INTERVAL_S:
        warn_once(name, f"{name}={text} is in milliseconds, and is raised to 100")
    return min(max(interval_s, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)
