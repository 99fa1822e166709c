"""Spools that a job has left behind, for `otelprof send` and `otelprof report`."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from msgspec import Struct
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._core import attributes as names
from otelprof._core.errors import InputError
from otelprof._core.request import ExportResult, Request
from otelprof._metrics.export import MetricsExporter
from otelprof._otlp.decode import attributes_of, scopes_of
from otelprof._otlp.exporter import Exporter
from otelprof._ship.follower import Follower, claim
from otelprof._spool import folder, locks
from otelprof._spool.counts import SpanCounts
from otelprof._spool.documents import read_manifest

# The job's own shipper ends within this time.
_SHIPPER_WAIT_S = 60.0
_RETRY_METRICS_S = 0.5


class SpoolResult(Struct):
    # Of what the spool still held.
    counts: SpanCounts
    traces: list[tuple[int | None, bytes]] = []
    # Why spans were rejected, and why delivery was given up.
    refusal: str | None = None
    failure: str | None = None
    removed: bool = True


def send_spool(
    spool: Path,
    exporter: Exporter,
    hub: MetricsExporter | None,
    keep_trying: Callable[[str, float], bool],
    on_progress: Callable[[int], None],
) -> SpoolResult:
    """Waits for the spool's own shipper to end. Raises `InputError`."""
    follower = _take_over(spool, hub)
    if follower is None:
        return SpoolResult(SpanCounts())
    return deliver_spool(follower, exporter, keep_trying, on_progress)


def deliver_spool(
    follower: Follower,
    exporter: Exporter,
    keep_trying: Callable[[str, float], bool],
    on_progress: Callable[[int], None],
) -> SpoolResult:
    """Deliver what is left, and release the spool. It is removed once it is empty."""
    traces: dict[bytes, int | None] = {}
    result = SpoolResult(SpanCounts(), removed=False)
    try:
        before = follower.counts
        for request in _requests(follower, final=False):
            receipt = exporter.deliver(request, keep_trying, cautious=True)
            follower.outbox.settle(receipt)
            if receipt.sent:
                _note_traces(request, traces)
            if receipt.unsent:
                result.failure = receipt.problem
                break
            if receipt.rejected:
                result.refusal = receipt.problem
            on_progress(request.spans)
        else:
            result.failure = _export_metrics(follower, keep_trying)
            result.removed = not (result.failure or follower.outbox.kept_spans)
        result.counts = follower.counts.since(before)
        result.counts.rejected += follower.outbox.kept_spans
        follower.report(result.failure)
    finally:
        follower.release(remove=result.removed)
    result.traces = [(step, trace_id) for trace_id, step in traces.items()]
    return result


def read_spool(spool: Path) -> Iterator[ExportTraceServiceRequest]:
    """What the spool would send. It is left as it is, and its job may be running."""
    read_manifest(spool)
    try:
        running = locks.is_held(spool / folder.JOB_LOCK)
        with tempfile.TemporaryDirectory(prefix="otelprof-") as copy:
            for name in folder.file_sizes(spool):
                with (
                    contextlib.suppress(FileNotFoundError),
                    open(folder.open_file(spool / name), "rb") as source,
                    open(Path(copy, name), "wb") as target,
                ):
                    shutil.copyfileobj(source, target)
            follower = claim(Path(copy))
            assert follower is not None
            try:
                for request in _requests(follower, final=running):
                    follower.outbox.settle(ExportResult(request.spans, 0, None, None))
                    with contextlib.suppress(DecodeError):
                        yield ExportTraceServiceRequest.FromString(request.body)
            finally:
                follower.release()
    except OSError as error:
        raise InputError(f"{spool}: the spool cannot be read: {error}") from None


def _export_metrics(follower: Follower, keep_trying: Callable[[str, float], bool]) -> str | None:
    """Returns the problem, if they could not be delivered."""
    while not follower.gone:
        follower.export_last_metrics()
        if (problem := follower.measurements.wait()) is None:
            break
        if not keep_trying(problem, _RETRY_METRICS_S):
            return f"the job's metrics are unsent: {problem}"
    return None


def _take_over(spool: Path, hub: MetricsExporter | None) -> Follower | None:
    """`None` if the job's own shipper finished the work meanwhile."""
    deadline = time.monotonic() + _SHIPPER_WAIT_S
    try:
        read_manifest(spool)
        if locks.is_held(spool / folder.JOB_LOCK):
            raise InputError(f"{spool}: its job is still running; `otelprof watch` ships live jobs")
        while (follower := claim(spool, hub)) is None:
            if time.monotonic() > deadline:
                raise InputError(f"{spool}: another otelprof process is sending it")
            time.sleep(0.1)
    except (InputError, OSError) as error:
        if not os.path.exists(spool / folder.MANIFEST):
            return None
        if isinstance(error, InputError):
            raise
        raise InputError(f"{spool}: the spool cannot be locked: {error}") from None
    return follower


def _requests(follower: Follower, final: bool) -> Iterator[Request]:
    """The journal is read only as fast as requests leave, so that none is evicted."""
    while not follower.gone:
        if (request := follower.outbox.take()) is not None:
            yield request
        elif follower.exhausted:
            return
        else:
            follower.poll(final)


def _note_traces(request: Request, traces: dict[bytes, int | None]) -> None:
    with contextlib.suppress(DecodeError):
        for scope in scopes_of(ExportTraceServiceRequest.FromString(request.body)):
            for span in scope.spans:
                if span.trace_id not in traces:
                    traces[span.trace_id] = attributes_of(span.attributes).get(names.STEP)
