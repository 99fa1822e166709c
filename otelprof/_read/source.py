"""A profile's bytes, decompressed, within the limits that every reader shares."""

import codecs
import gzip
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader, BytesIO
from pathlib import Path
from typing import IO

from otelprof._core.errors import InputError
from otelprof._read.limits import BINARY_BYTES, Allowance

MAX_BYTES = 16 << 30
# Real profiles shrink 10 to 50 times. The ratio is checked only once a file has grown large.
MAX_RATIO = 200
RATIO_FROM_BYTES = 64 << 20
HEAD_BYTES = 64 << 10

_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"


class Source:
    """Reads until the data ends or its compression breaks, which `damage` then describes."""

    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.path = path
        self.damage: str | None = None
        self.allowance = Allowance(path)
        self._file = file
        self._total = 0
        self._stream: BufferedIOBase = file
        self._faults: tuple[type[Exception], ...] = (gzip.BadGzipFile, zlib.error)
        magic = file.peek(4)[:4]
        if magic.startswith(_GZIP):
            self._stream = gzip.GzipFile(fileobj=file)
        elif magic == _ZSTD:
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
            self._stream = zstd.ZstdFile(file)
            self._faults = (zstd.ZstdError,)
        self.compressed = self._stream is not file
        head = self._decompress(4)
        encoding = json.detect_encoding(head)
        # Any other is a guess from zero bytes, which a binary format has too.
        wide = encoding in ("utf-16", "utf-32")
        self._decoder = codecs.getincrementaldecoder(encoding)("replace") if wide else None
        self._held = self._as_utf8(head).removeprefix(codecs.BOM_UTF8)

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end. Text with a byte-order mark comes as plain UTF-8."""
        while len(self._held) < size and (more := self._decompress(size - len(self._held))):
            self._held += self._as_utf8(more)
        taken, self._held = self._held[:size], self._held[size:]
        return taken

    def copy_to(self, target: IO[bytes], max_bytes: int = MAX_BYTES) -> list[str]:
        """Copy all of a format that cannot be streamed. Returns a sentence if some was lost."""
        size = 0 if self.compressed else self.path.stat().st_size
        while size <= max_bytes and (chunk := self.read(1 << 20)):
            self.allowance.spend(BINARY_BYTES, len(chunk))
            target.write(chunk)
            size = max(size, target.tell())
        if size > max_bytes:
            raise InputError(f"{self.path}: it passes its format's limit of {max_bytes >> 20} MiB")
        return [self.damage] if self.damage else []

    def tail(self, size: int) -> bytes:
        """The last bytes of the file, or none if they cannot be had without reading the rest."""
        if self.compressed:
            return b""
        descriptor = self._file.fileno()
        return os.pread(descriptor, size, max(os.fstat(descriptor).st_size - size, 0))

    def _as_utf8(self, data: bytes) -> bytes:
        return self._decoder.decode(data).encode() if self._decoder else data

    def _decompress(self, size: int) -> bytes:
        parts = []
        try:
            # Unlike `read`, `read1` does not throw away what came before a fault.
            while size and not self.damage and (part := self._stream.read1(size)):
                parts.append(part)
                size -= len(part)
                self._total += len(part)
        except EOFError:
            self.damage = "its compressed stream is cut short"
        except self._faults as error:
            self.damage = f"its compressed stream is damaged ({error})"
        if self._total > MAX_BYTES:
            raise InputError(f"{self.path}: it passes the limit of {MAX_BYTES >> 30} GiB")
        if self._total > max(RATIO_FROM_BYTES, MAX_RATIO * self._file.tell()):
            raise InputError(
                f"{self.path}: it decompresses to over {MAX_RATIO} times its size, "
                "which is past the limit"
            )
        return b"".join(parts)


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Open a plain, gzip or zstd file. What the system refuses becomes an `InputError`."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could block for ever
            raise InputError(f"{path}: it is not a regular file")
        if status.st_size > MAX_BYTES:
            raise InputError(f"{path}: it passes the limit of {MAX_BYTES >> 30} GiB")
        with open(path, "rb") as file:
            yield Source(path, file)
    except OSError as error:
        raise InputError(f"{path}: it cannot be read ({error.strerror or error})") from None


def read_whole(path: Path, max_bytes: int) -> tuple[bytes, list[str], Allowance]:
    """The content, a sentence if some of it was lost, and the limits on what it may hold."""
    content = BytesIO()
    with open_source(path) as source:
        problems = source.copy_to(content, max_bytes)
    return content.getvalue(), problems, source.allowance
