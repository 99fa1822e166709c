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

from otelprof import _attributes as names
from otelprof._errors import InputError
from otelprof._ship.courier import Courier, Receipt
from otelprof._ship.decode import attributes_of, scopes_of
from otelprof._ship.request import Request
from otelprof._shipper.follower import Follower, claim
from otelprof._spool import folder, locks
from otelprof._spool.books import Books
from otelprof._spool.documents import read_manifest

# The job's own shipper ends within this time.
_SHIPPER_WAIT_S = 60.0


class SpoolResult(Struct):
    # Of what the spool still held.
    books: Books
    traces: list[tuple[int | None, bytes]] = []
    problem: str | None = None


def send_spool(
    spool: Path,
    courier: Courier,
    keep_trying: Callable[[str, float], bool],
    on_progress: Callable[[int], None],
) -> SpoolResult:
    """Deliver what is left, and remove the spool once it is empty. Raises `InputError`."""
    follower = _take_over(spool)
    if follower is None:
        return SpoolResult(Books())
    traces: dict[bytes, int | None] = {}
    before, problem, emptied = follower.books, None, False
    try:
        for request in _requests(follower, final=False):
            receipt = courier.deliver(request, keep_trying, cautious=True)
            follower.outbox.settle(receipt)
            if receipt.sent:
                _note_traces(request, traces)
            if receipt.rejected or receipt.unsent:
                problem = receipt.problem
            if receipt.unsent:
                break
            on_progress(request.spans)
        else:
            emptied = True
        books = follower.books.since(before)
        follower.report(problem)
    finally:
        follower.release(remove=emptied)
    return SpoolResult(books, [(step, trace_id) for trace_id, step in traces.items()], problem)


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
                    follower.outbox.settle(Receipt(request.spans, 0, None, None))
                    with contextlib.suppress(DecodeError):
                        yield ExportTraceServiceRequest.FromString(request.body)
            finally:
                follower.release()
    except OSError as error:
        raise InputError(f"{spool}: the spool cannot be read: {error}") from None


def _take_over(spool: Path) -> Follower | None:
    """`None` if the job's own shipper finished the work meanwhile."""
    deadline = time.monotonic() + _SHIPPER_WAIT_S
    read_manifest(spool)
    try:
        if locks.is_held(spool / folder.JOB_LOCK):
            raise InputError(f"{spool}: its job is still running; `otelprof watch` ships live jobs")
        while (follower := claim(spool)) is None:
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
