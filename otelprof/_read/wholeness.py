"""Whether a profile's writer has finished, judged from the file alone."""

from itertools import islice
from pathlib import Path

from otelprof._core.errors import InputError
from otelprof._read.profiles import format_of
from otelprof._read.protos_wire import split_fields
from otelprof._read.source import Source, open_source

_CHUNK_BYTES = 4 << 20
_MAX_PROTOBUF_BYTES = 2 << 30
# A file with more is taken to be whole, and left to its reader's limits.
_MAX_FIELDS = 200_000


def is_whole(path: Path) -> bool:
    try:
        form = format_of(path, thorough=True)
        with open_source(path) as source:
            if form == "trace_events":
                whole = _json_is_closed(source)
            elif form == "nsys":
                whole = _database_is_full(source)
            else:
                fields = islice(split_fields(source.read(_MAX_PROTOBUF_BYTES)), _MAX_FIELDS)
                whole = all(field[2] for field in fields)
            return whole and source.damage is None
    except InputError:
        return False


def _json_is_closed(source: Source) -> bool:
    """Braces in names pair up too, as a rule. Where they do not, the file only waits longer."""
    depth, ending = 0, b""
    is_array = None
    while chunk := source.read(_CHUNK_BYTES):
        if is_array is None:
            is_array = b"[" in chunk.partition(b"{")[0]
        depth += chunk.count(b"{") - chunk.count(b"}")
        ending = chunk.rstrip()[-1:] or ending
    return depth == 0 and ending == (b"]" if is_array else b"}")


def _database_is_full(source: Source) -> bool:
    header = source.read(100)
    page_bytes, pages = int.from_bytes(header[16:18], "big"), int.from_bytes(header[28:32], "big")
    size = len(header)
    while chunk := source.read(_CHUNK_BYTES):
        size += len(chunk)
    writing = source.path.with_name(source.path.name + "-journal").exists()
    return size >= pages * (65536 if page_bytes == 1 else page_bytes) and not writing
