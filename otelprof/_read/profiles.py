"""Telling a profile's format by its content, and reading it."""

import re
import shlex
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Literal

from otelprof._errors import InputError
from otelprof._model import Timeline
from otelprof._read.event_stream import BYTE_ORDER_MARK
from otelprof._read.source import HEAD_BYTES, open_source
from otelprof._read.steps import apply_step_range

Format = Literal["trace_events", "xplane", "nsys", "pprof"]

_BINARY: tuple[Format, ...] = ("nsys", "xplane", "pprof")
_TRACE_OBJECT = re.compile(rb'"(?:traceEvents|deviceProperties|distributedInfo)"\s*:')
_TRACE_ARRAY = re.compile(rb'\[[\s,]*\{.*?"ph"\s*:', re.DOTALL)
_NSYS_REPORT = b"NVIDIA Tegra Profiler Report"
_FOREIGN = {
    rb'\{\s*"resource(?:Spans|Metrics|Logs|_spans)"': "it holds OTLP JSON, which is output "
    "rather than a profile; the Collector's otlpjsonfile receiver can send it",
    rb"PK\x03\x04": "it is a zip archive or a torch checkpoint, not a profile",
    rb"(?s:.{257})ustar": "it is a tar archive; unpack it first",
    rb"BZh|\xfd7zXZ|\x04\x22\x4d\x18": "only gzip and zstd compression are read; unpack it first",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "it is compressed twice; unpack it once first",
    rb"\xff\xfe|\xfe\xff": "it is UTF-16 text; convert it to UTF-8 first",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"\x80[\x02-\x05]": "it is a Python pickle, which is never loaded",
    rb"SQLite format 3": "it is an SQLite database, but no Nsight Systems export",
    rb"(?:\[\s*){64}": "it is JSON nested past any trace's depth, with no trace events",
    rb"[\[{]": "it is JSON, but holds no trace events",
}


class NotAProfile(InputError):
    """A file that is empty, or in no format that is read."""


def read_profile(path: Path, *, step_range: str | None = None) -> list[Timeline]:
    """The timeline of each process in a profile of any format. Raises `InputError`."""
    form = format_of(path, thorough=True)
    read: Callable[[Path], list[Timeline]]
    read = getattr(import_module(f"otelprof._read.{form}"), f"read_{form}")
    timelines = read(path)
    if step_range and timelines:
        apply_step_range(timelines, step_range)
    return timelines


def format_of(path: Path, *, thorough: bool) -> Format:
    """With `thorough`, a long JSON object may be a trace whose events come late."""
    with open_source(path) as source:
        head = source.read(HEAD_BYTES)
        if not head:
            raise NotAProfile(f"{path}: {source.damage or 'it is empty'}")
        text = head.removeprefix(BYTE_ORDER_MARK).lstrip()
        while not text and (more := source.read(HEAD_BYTES)):
            text = more.lstrip()
    if (text.startswith(b"{") and _TRACE_OBJECT.search(text)) or _TRACE_ARRAY.match(text):
        return "trace_events"
    for form in _BINARY:
        if import_module(f"otelprof._read.{form}").looks_like(head):
            return form
    if head.startswith(_NSYS_REPORT) or path.suffix in (".nsys-rep", ".qdrep"):
        export = shlex.quote(str(path.with_suffix(".sqlite")))
        raise InputError(
            f"{path}: only Nsight Systems reads its reports; export this one with "
            f"`nsys export --type sqlite --output {export} {shlex.quote(str(path))}`"
        )
    cause = next((cause for start, cause in _FOREIGN.items() if re.match(start, text)), None)
    if cause == _FOREIGN[rb"[\[{]"]:
        if len(head) == HEAD_BYTES:
            if thorough and (text.startswith(b"{") or re.match(rb"\[\s*\{", text)):
                return "trace_events"
        elif not re.search(rb"[\]}]\s*\Z", text):
            cause = "it is JSON that is cut short before any trace event"
    if not text:
        cause = "it is empty"
    unknown = "it is not a Trace Event, XPlane, Nsight Systems or JAX memory profile"
    raise NotAProfile(f"{path}: {source.damage or cause or unknown}")
