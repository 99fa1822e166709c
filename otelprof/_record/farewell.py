"""What the job is told about its spans when it leaves the profiler."""

import shlex
from pathlib import Path

from otelprof._destination import Destination
from otelprof._guard import log, warn
from otelprof._settings import Settings
from otelprof._spool import folder
from otelprof._spool.documents import Status


def _send_command(spool: Path, settings: Settings, destination: Destination) -> str:
    words = ["otelprof", "send", str(spool)]
    if destination.exporter != "otlp":
        words += ["--exporter", destination.exporter]
    elif settings.endpoint:
        words += ["--endpoint", destination.endpoint, "--protocol", destination.protocol]
    return shlex.join(words)


def report_unsent(
    spool: Path, status: Status, why: str, settings: Settings, destination: Destination
) -> None:
    size = f"{sum(folder.file_sizes(spool).values()) / 1e6:.1f} MB"
    amount = f"{status.books.spooled:,} spans" if status.books.spooled else "spans"
    secrets = destination.headers or destination.query
    how = " (and the job's headers in OTELPROF_HEADERS)" if secrets else ""
    warn(
        f"{amount} are unsent and stay in the spool ({size}): {why.rstrip('.')}. "
        f"Send them later{how} with: {_send_command(spool, settings, destination)}"
    )


def report_books(status: Status) -> None:
    books = status.books
    if books.rejected or books.dropped or status.windows_lost:
        counts = f"{books.sent:,} sent, {books.rejected:,} rejected, {books.dropped:,} dropped"
        windows = f"; {status.windows_lost} window(s) lost their operators" * bool(
            status.windows_lost
        )
        warn(f"of {books.recorded:,} spans, {counts}{windows}: {'; '.join(status.losses)}")
    elif status.done:
        log.info("otelprof: %d spans sent, %d folded into their parents", books.sent, books.folded)
