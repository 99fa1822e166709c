"""A spool file that can still be saved once the disk is full."""

import contextlib
import os
import shutil
import zlib
from pathlib import Path

from otelprof._spool import folder
from otelprof._spool.records import SEGMENT_BYTES

RESERVE_BYTES = 64 << 10
_EMPTY = bytes(2)


class ReservedFile:
    """`NAME.reserve` is allocated beforehand. It holds either nothing or a newer version."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reserve = path.with_suffix(".reserve")

    def allocate(self) -> None:
        with contextlib.suppress(OSError):
            # The job's next segment matters more.
            spare = shutil.disk_usage(self._path.parent).free - SEGMENT_BYTES
            if spare > 2 * RESERVE_BYTES and not os.path.lexists(self._reserve):
                folder.write_file(self._reserve, bytes(RESERVE_BYTES))

    def read(self) -> bytes:
        """Raises OSError."""
        with contextlib.suppress(OSError, zlib.error):
            # The stream has an end mark and a checksum, so padding and torn writes do no harm.
            stream = zlib.decompressobj()
            data = stream.decompress(folder.read_file(self._reserve))
            if stream.eof:
                return data
        return folder.read_file(self._path)

    def write(self, data: bytes) -> bool:
        """Returns whether it was stored."""
        try:
            folder.write_file(self._path, data)
        except OSError:
            packed = zlib.compress(data, 1)
            return len(packed) <= RESERVE_BYTES and folder.overwrite(self._reserve, packed)
        folder.overwrite(self._reserve, _EMPTY)
        return True
