"""All of a binary profile at once, for the formats that cannot be streamed."""

import io
from pathlib import Path
from typing import IO

from otelprof._core.errors import InputError
from otelprof._read.limits import BINARY_BYTES, Allowance
from otelprof._read.source import MAX_BYTES, Source, open_source


def read_whole(path: Path, max_bytes: int) -> tuple[bytes, list[str], Allowance]:
    """The content, a sentence if some of it was lost, and the limits on what it may hold."""
    content = io.BytesIO()
    with open_source(path) as source:
        problems = copy_whole(source, content, max_bytes)
    return content.getvalue(), problems, source.allowance


def copy_whole(source: Source, target: IO[bytes], max_bytes: int = MAX_BYTES) -> list[str]:
    size = 0 if source.compressed else source.path.stat().st_size
    while size <= max_bytes and (chunk := source.read(1 << 20)):
        source.allowance.spend(BINARY_BYTES, len(chunk))
        target.write(chunk)
        size = max(size, target.tell())
    if size > max_bytes:
        raise InputError(f"{source.path}: it passes its format's limit of {max_bytes >> 20} MiB")
    return [source.damage] if source.damage else []
