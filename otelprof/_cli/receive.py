"""`otelprof receive`: write what arrives over OTLP to JSON lines files."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

from otelprof._cli.terminal import counted
from otelprof._core.destination.endpoint import GRPC_PORT, HTTP_PORT
from otelprof._core.errors import UsageError
from otelprof._otlp.decode import count_spans
from otelprof._otlp.otlp_json import JsonLinesFile
from otelprof._otlp.receiver.limits import Refusal
from otelprof._otlp.receiver.server import Receiver

_PORT = click.IntRange(0, 65535)


class _Files:
    def __init__(self, traces: str, metrics: str | None) -> None:
        if metrics and os.path.realpath(metrics) == os.path.realpath(traces):
            raise UsageError("--out and --metrics-out must differ: a file holds one signal")
        self.spans = self.exports = 0
        self.failure: str | None = None
        # Whoever read our output, such as `head`, has gone.
        self.unread = False
        named = [path for path in (traces, metrics) if path and path != "-"]
        self._made = [path for path in named if not os.path.lexists(path)]
        self.traces = JsonLinesFile(traces, append=True)
        self.metrics = JsonLinesFile(metrics, append=True) if metrics else None
        # This one is made only if metrics come, and never beside a pipe or a device.
        self._beside = None
        if traces != "-" and os.path.isfile(traces) and not os.path.islink(traces):
            self._beside = Path(traces).with_suffix(".metrics.jsonl")

    def write_traces(self, message: Any) -> None:
        if spans := count_spans(message):
            self._write(self.traces, message)
            self.spans += spans

    def write_metrics(self, message: Any) -> None:
        if self.metrics is None and self._beside and message.resource_metrics:
            try:
                self.metrics = JsonLinesFile(self._beside, append=True)
            except UsageError as error:
                self._beside = None
                click.echo(f"otelprof: metrics are refused: {error}", err=True)
        if self.metrics is None and self._beside is None:
            raise Refusal(404, "this receiver keeps no metrics; start it with --metrics-out")
        if self.metrics and message.resource_metrics:
            self._write(self.metrics, message)
            self.exports += 1

    def close(self) -> None:
        self.traces.close()
        if self.metrics:
            self.metrics.close()

    def remove_new(self) -> None:
        for path in self._made:
            Path(path).unlink(missing_ok=True)

    def _write(self, file: JsonLinesFile, message: Any) -> None:
        try:
            file.write(message)
        except BrokenPipeError:
            self.unread = True
            raise
        except OSError as error:
            if self.failure is None:
                self.failure = f"cannot write {file.name}: {error.strerror}"
                click.echo(f"otelprof: {self.failure}; senders are told to retry", err=True)
            raise


@click.command("receive")
@click.option(
    "--out",
    "-o",
    default="traces.jsonl",
    show_default=True,
    metavar="FILE",
    help="Append traces here. - is standard output.",
)
@click.option(
    "--metrics-out",
    metavar="FILE",
    help="Append metrics here. By default NAME.metrics.jsonl beside --out.",
)
@click.option("--grpc-port", type=_PORT, default=GRPC_PORT, show_default=True, help="0 picks one.")
@click.option("--http-port", type=_PORT, default=HTTP_PORT, show_default=True, help="0 picks one.")
def command(out: str, metrics_out: str | None, grpc_port: int, http_port: int) -> int:
    """Receive OTLP on loopback and write OTLP JSON lines, until interrupted."""
    to_stderr = "-" in (out, metrics_out)
    counts_aloud = not to_stderr and sys.stdout.isatty()
    files = _Files(out, metrics_out)
    stop = threading.Event()
    previous = {
        number: signal.signal(number, lambda *_: stop.set())
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with Receiver(
            files.write_traces, files.write_metrics, grpc_port=grpc_port, http_port=http_port
        ) as receiver:
            click.echo(f"OTLP/gRPC  {receiver.grpc_endpoint}", err=to_stderr)
            click.echo(f"OTLP/HTTP  {receiver.http_endpoint}", err=to_stderr)
            click.echo(f"Writing to {out}. Ctrl-C stops.", err=to_stderr)
            # A signal that lands on another thread does not end a wait with no timeout.
            while not stop.wait(0.25) and not files.unread:
                if counts_aloud:
                    click.echo(f"{counted(files.spans, 'span')}\r", nl=False)
    except UsageError:
        files.remove_new()
        raise
    finally:
        files.close()
        for number, handler in previous.items():
            signal.signal(number, handler)
    click.echo(f"Wrote {counted(files.spans, 'span')} to {out}", err=to_stderr)
    if files.metrics:
        exports = counted(files.exports, "metric export")
        click.echo(f"Wrote {exports} to {files.metrics.name}", err=to_stderr)
    return 1 if files.failure else 0
