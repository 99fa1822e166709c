"""Delivers the whole of a spool whose job has ended, on the caller's thread."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._core.errors import InputError
from otelprof._core.request import ExportResult, Request
from otelprof._metrics.export import MetricsExporter
from otelprof._otlp.delivery import Delivery
from otelprof._ship.follower import Follower, claim
from otelprof._spool import folder, locks
from otelprof._spool.documents import read_manifest

# The job's own shipper ends within this time.
_SHIPPER_WAIT_S = 60.0
_RETRY_METRICS_S = 0.5


def drain_spool(
    follower: Follower, delivery: Delivery, on_sent: Callable[[Request], None] = lambda _: None
) -> bool:
    """Deliver what is left and release the spool. Returns whether it was emptied and removed."""
    emptied = False
    try:
        before = follower.counts
        for request in _requests(follower, final=False):
            result = delivery.send(request)
            follower.outbox.settle(result)
            if result.sent:
                on_sent(request)
            if result.unsent:
                break
        else:
            emptied = _export_metrics(follower, delivery) and not follower.outbox.kept_spans
        after = follower.counts
        delivery.counts.recorded += before.spooled + after.recorded - before.recorded
        delivery.counts.folded += after.folded - before.folded
        delivery.counts.dropped += after.dropped - before.dropped
        follower.report(delivery.failure)
    finally:
        follower.release(remove=emptied)
    return emptied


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


def _export_metrics(follower: Follower, delivery: Delivery) -> bool:
    while not follower.gone:
        follower.export_last_metrics()
        if (problem := follower.measurements.wait()) is None:
            break
        if not delivery.keep_trying(f"the job's metrics are unsent: {problem}", _RETRY_METRICS_S):
            return False
    delivery.progressed()
    return True


def take_over(spool: Path, hub: MetricsExporter | None) -> Follower | None:
    """Waits for the job's own shipper. `None` if that delivered it all. Raises `InputError`."""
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
