"""How much a file may hold. The time and memory that reading takes go by counts, not by bytes.

A few kilobytes can decompress to millions of empty events. Real events differ from each other, if
only in their times, so each takes room however well the file is compressed. Most limits therefore
grow with the file's compressed size, and a long recording passes them as easily as a short one.
"""

import zlib
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from otelprof._core.errors import InputError

_SAMPLES, _SAMPLE_BYTES = 16, 64 << 10


class Limit(Struct, eq=False):
    what: str
    in_any_file: int
    per_compressed_byte: float = 0


# The comments give the most that real files were seen to have for each compressed byte.
EVENTS = Limit("events", 100_000, 2)  # 0.12
VALUES = Limit("values", 500_000, 16)  # 0.9, and 8.5 where every event must be repaired
STEPS = Limit("steps", 5000, 0.5)
OTLP_OBJECTS = Limit("JSON objects", 500_000, 8)  # 1.7
BINARY_BYTES = Limit("decompressed bytes", 2 << 20, 100)  # 8
LINES = Limit("threads and streams", 20_000, 0.05)
PROCESSES = Limit("processes", 4096)
PLANES = Limit("planes", 4096)
HEADER_VALUES = Limit("values before and after its events", 2_000_000)
# An optimizer's step over 10,000 tensors has about 200,000.
MAX_EVENT_VALUES = 300_000

# A file may have this many damaged or empty items, and more in proportion to its sound ones.
MAX_DAMAGED = 50_000
_DAMAGED_PER_SOUND = 10


class PastLimit(InputError):
    """Sound or not, the file holds too much."""


class Allowance:
    """What one file has used of its limits. Passing one raises `PastLimit`."""

    def __init__(self, path: Path, compressed_bytes: int = 0) -> None:
        """`compressed_bytes` is for data that is in no file."""
        self._path = path
        if compressed_bytes:
            self._compressed_bytes = compressed_bytes
        self._used: dict[Limit, int] = {}

    def spend(self, limit: Limit, count: int) -> None:
        used = self._used[limit] = self._used.get(limit, 0) + count
        if used > limit.in_any_file:
            more = limit.per_compressed_byte * self._compressed_bytes
            if used > (most := limit.in_any_file + int(more)):
                why = ", which is low for this file because it is so repetitive" if more else ""
                raise PastLimit(f"{self._path}: it passes the limit of {most:,} {limit.what}{why}")

    def check_damage(self, what: str, damaged: int, sound: int) -> None:
        if damaged > (most := MAX_DAMAGED + _DAMAGED_PER_SOUND * sound):
            raise PastLimit(f"{self._path}: it passes the limit of {most:,} damaged {what}")

    @cached_property
    def _compressed_bytes(self) -> int:
        """A generous estimate: the file is taken to shrink as little as any sample of it does."""
        size, shares = self._path.stat().st_size, [0.0]
        with open(self._path, "rb") as file:
            for offset in range(0, size, max(size // _SAMPLES + 1, _SAMPLE_BYTES)):
                file.seek(max(min(offset, size - _SAMPLE_BYTES), 0))
                if sample := file.read(_SAMPLE_BYTES):
                    shares.append(len(zlib.compress(sample)) / len(sample))
        return int(size * max(shares))


def count_values(text: bytes, start: int = 0, end: int | None = None) -> int:
    """About how many values and keys JSON text holds, found without parsing it."""
    return sum(text.count(mark, start, end) for mark in (b",", b"[", b"{", b":"))
