"""Lines that a shipper leaves in a spool, for the job to print in its own log."""

import contextlib
import os
from pathlib import Path

from otelprof._spool import folder

_MAX_BYTES = 64 << 10


def post_notice(spool: Path, message: str) -> None:
    line = " ".join(message.split()).encode(errors="replace") + b"\n"
    with contextlib.suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(folder.open_file(spool / folder.NOTICES, flags), "ab", buffering=0) as file:
            if file.tell() < _MAX_BYTES:
                file.write(line)


class NoticeReader:
    def __init__(self, spool: Path) -> None:
        self._path = spool / folder.NOTICES
        self._read_bytes = 0

    def has_new(self) -> bool:
        return os.access(self._path, os.F_OK) and self._size() != self._read_bytes

    def take_new(self) -> list[str]:
        try:
            data = folder.read_file(self._path)
        except OSError:
            return []
        # A shorter file belongs to a spool that was made again.
        start = self._read_bytes if self._read_bytes <= len(data) else 0
        self._read_bytes = data.rfind(b"\n") + 1
        return data[start : self._read_bytes].decode(errors="replace").splitlines()

    def _size(self) -> int:
        try:
            return self._path.lstat().st_size
        except OSError:
            return self._read_bytes
