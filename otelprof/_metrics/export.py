"""Exports the metrics of all the ranks that a process ships, on a thread of its own.

The OTLP exporter's encoder makes the bytes. They leave by the transport that spans use: the stock
exporter cannot say why it failed, so it would log an error every minute against a backend that
takes no metrics.
"""

import math
import threading
import time
from collections.abc import Sequence

from otelprof._core.destination import Destination
from otelprof._core.guard import guard, log, warn
from otelprof._core.identity import Identity, resource_of
from otelprof._core.model import Attributes
from otelprof._core.request import Request
from otelprof._metrics.meters import Meters
from otelprof._metrics.rank import JobMetrics
from otelprof._otlp.exporter import open_transport
from otelprof._otlp.transports.outcome import Accepted, Outcome, Refused, Retry, Transport
from otelprof._spool.metric_totals import Totals
from otelprof._spool.reserved import ReservedFile

# A rate needs two samples, so the first comes early.
_FIRST_EXPORT_S = 5.0
_UNSUPPORTED_PAUSE_S = 600.0
_CHECKPOINT_WAIT_S = 1.0
# A rank's export is some tens of kilobytes.
_JOBS_PER_REQUEST = 16


class MetricsExporter:
    """Unless it is `periodic`, a rank's metrics are exported only when they are closed."""

    def __init__(self, destination: Destination, periodic: bool = True) -> None:
        self._destination, self._periodic = destination, periodic
        self._interval_s = destination.metrics.interval_s
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._jobs: list[JobMetrics] = []
        self._due = math.inf
        self._closing = False
        self._thread: threading.Thread | None = None
        # Why the receiver refused our credentials, until it accepts an export.
        self.denial: str | None = None
        # Only the thread uses these.
        self._transport: Transport | None = None
        # An answer that stands for every export until that time.
        self._standing: tuple[Outcome, float] = (Accepted(), 0.0)
        self._said_unsupported = self._failing = self._was_accepted = False

    @property
    def enabled(self) -> bool:
        return self._destination.exporter != "none"

    @property
    def takes_exemplars(self) -> bool:
        return self._destination.metrics.exemplar_filter != "always_off"

    def job(
        self,
        identity: Identity,
        resource: Attributes,
        stored: tuple[Totals, ReservedFile] | None = None,
    ) -> JobMetrics:
        """`stored` has totals that the caller checkpoints, and a file for what was exported."""
        totals, exports_file = stored or (Totals(), None)
        if not self.enabled:
            return JobMetrics(Meters(totals), (), lambda job: job.closed.set())
        totals.temporality = totals.temporality or self._destination.metrics.temporality
        meters = Meters(totals, exports_file)
        resource = resource_of(identity, {}) + resource
        job = JobMetrics(meters, resource, self._schedule, checkpointed=stored is not None)
        if self._periodic:
            with self._lock:
                first = time.monotonic() + min(self._interval_s, _FIRST_EXPORT_S)
                self._due = min(self._due, first)
            self._schedule(job)
        return job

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

    def _schedule(self, job: JobMetrics) -> None:
        with self._lock, guard("starting metrics"):
            if job not in self._jobs:
                self._jobs.append(job)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="otelprof-metrics", daemon=True)
                thread.start()
                self._thread = thread
        self._wake.set()

    def _run(self) -> None:
        while self._jobs or not self._closing:
            self._wake.wait(min(max(self._due - time.monotonic(), 0), self._interval_s))
            self._wake.clear()
            jobs = self._take_due()
            deadline = time.monotonic() + _CHECKPOINT_WAIT_S
            for published in [job.ask_to_publish() for job in jobs]:
                published.wait(max(deadline - time.monotonic(), 0))
            for first in range(0, len(jobs), _JOBS_PER_REQUEST):
                self._export_and_retire(jobs[first : first + _JOBS_PER_REQUEST])
        if self._transport is not None:
            with guard("closing the metrics connection"):
                self._transport.close()

    def _take_due(self) -> list[JobMetrics]:
        with self._lock:
            self._jobs = [job for job in self._jobs if not job.abandoned]
            if time.monotonic() < self._due:
                return [job for job in self._jobs if job.urgent or job.closing]
            self._due = time.monotonic() + self._interval_s
            return list(self._jobs)

    def _export_and_retire(self, jobs: Sequence[JobMetrics]) -> None:
        # Read before collecting: a job that closes later still has a last export to come.
        ending = [job for job in jobs if job.closing]
        for job in jobs:
            job.urgent = False
        problem = None
        try:
            with guard("exporting metrics"):
                behind = [job for job in jobs if job.meters.repeats]
                problem = self._export(jobs) or self._export(behind)
        finally:
            for job in ending:
                with self._lock:
                    self._jobs.remove(job)
                job.problem = problem
                job.closed.set()

    def _export(self, jobs: Sequence[JobMetrics]) -> str | None:
        """One attempt. Returns the problem, if another attempt could succeed."""
        outcome, until = self._standing
        if time.monotonic() >= until:
            encoded = {job.meters: body for job in jobs if (body := self._body(job))}
            if not encoded:
                return None
            outcome = self._send(list(encoded.values()))
            if not isinstance(outcome, Retry):
                for meters in encoded:
                    meters.settle(accepted=isinstance(outcome, Accepted))
        # Credentials that never worked may be meant for spans alone.
        expired = isinstance(outcome, Refused) and outcome.unauthorized and self._was_accepted
        return outcome.problem if expired or isinstance(outcome, Retry) else None

    def _body(self, job: JobMetrics) -> bytes | None:
        """Encodes one rank, so that a bad value spoils no other rank's export."""
        # These are slow to load, and a shipper with metrics off does without them.
        from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

        from otelprof._metrics.sdk_data import metrics_data

        with guard("collecting metrics"):
            if not job.abandoned:
                data = metrics_data(job.resource, job.meters.collect())
                if self._destination.exporter == "console":
                    return data.to_json(indent=None).encode()
                body: bytes = encode_metrics(data).SerializeToString()
                return body
        return None

    def _send(self, bodies: list[bytes]) -> Outcome:
        if self._destination.exporter == "console":
            print(b"\n".join(bodies).decode(), flush=True)
            return Accepted()
        if self._transport is None:
            self._transport = open_transport(self._destination)
        # Protobuf messages merge when joined.
        outcome = self._transport.send(Request(b"".join(bodies), len(bodies)))
        endpoint = self._destination.endpoint
        if isinstance(outcome, Accepted) and not outcome.rejected:
            self._failing, self._was_accepted, self.denial = False, True, None
        elif isinstance(outcome, Refused) and outcome.unsupported:
            self._standing = outcome, time.monotonic() + _UNSUPPORTED_PAUSE_S
            if not self._said_unsupported:
                self._said_unsupported = True
                log.info("otelprof: %s takes no metrics, so only spans are sent", endpoint)
        else:
            if isinstance(outcome, Refused) and outcome.unauthorized:
                self.denial = outcome.problem
            if isinstance(outcome, Retry):
                pause_s = min(outcome.after_s, _UNSUPPORTED_PAUSE_S)
                self._standing = outcome, time.monotonic() + pause_s
            if not self._failing:
                self._failing = True
                warn(f"metrics wait until {endpoint} takes them: {outcome.problem}")
        return outcome
