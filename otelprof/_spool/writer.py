"""Appends records to memory-mapped segments, which outlive a killed process."""

import io
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

from otelprof._core.guard import ignoring, pass_on_if_signalled
from otelprof._core.threads import new_reentrant_lock
from otelprof._spool import folder
from otelprof._spool.records import SEGMENT_BYTES, Gap, Note, encode_note

_RETRY_S = 0.5
_MAX_NOTE_BYTES = SEGMENT_BYTES // 2

# Reentrant, because a signal handler or the garbage collector may record in the middle of a record.
lock = new_reentrant_lock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]

# Refuses every record as a full mapping does, with a ValueError from C.
with io.BytesIO() as _closed:
    _no_room = _closed.write


def _allocate(descriptor: int) -> None:
    # A write to a sparse mapping on a full disk would kill the process.
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, SEGMENT_BYTES)
    elif os.write(descriptor, bytes(SEGMENT_BYTES)) < SEGMENT_BYTES:
        raise OSError("No space left on device")


def make_room(spool: Path, max_bytes: int, needed: int = 0) -> bool:
    """Evict windows, oldest first, until `needed` more bytes fit under the cap."""
    sizes = folder.file_sizes(spool)
    excess = sum(sizes.values()) + needed - max_bytes
    for name, size in sizes.items():
        if excess > 0 and name.startswith(folder.WINDOW_PREFIX):
            folder.remove_file(spool / name)
            excess -= size
    return excess <= 0


class Journal:
    """`write` is the mapping's own method: atomic under the GIL, and a ValueError when full."""

    __slots__ = (
        "_deferred",
        "_gap",
        "_mapping",
        "_max_bytes",
        "_next_segment",
        "_preamble",
        "_retry_at",
        "_spool",
        "trouble",
        "write",
    )

    def __init__(self, spool: Path, max_bytes: int, preamble: Callable[[], list[Note]]) -> None:
        self._spool = spool
        self._max_bytes = max_bytes
        self._preamble = preamble
        self._mapping: mmap.mmap | None = None
        self._next_segment = 0
        self._retry_at = 0.0
        self._deferred: list[tuple[bytes, int]] | None = None
        self._gap: Gap | None = None
        # For another thread to report: logging under `lock` could deadlock with a log handler.
        self.trouble: str | None = None
        self.write: Callable[[bytes], object] = _no_room

    def note(self, note: Note, time_ns: int = 0, spans: int = 0) -> None:
        """Append a note. `spans` is how many would be lost with it."""
        record = encode_note(note, time_ns or time.monotonic_ns())
        try:
            self.write(record)
        except ValueError as full:
            pass_on_if_signalled(full)
            self.overflow(record, spans)

    def overflow(self, record: bytes, spans: int) -> None:
        """Append a record that `write` refused, or count it as lost."""
        with lock:
            if self._deferred is not None:
                self._deferred.append((record, spans))
            elif not (self._fits(record) or (self._advance(len(record)) and self._fits(record))):
                self._gap = self._gap or Gap(0, "a record was too large")
                self._gap.spans += spans

    @property
    def unreported(self) -> Gap | None:
        """What was lost since the last record that could be written."""
        return self._gap

    def restart(self) -> None:
        """Move to a new segment now, as when the spool was deleted under this one."""
        with lock:
            self._retry_at = 0.0
            self._advance(0)

    def close(self) -> None:
        with lock:
            self._retry_at = float("inf")
            self._unmap()

    @property
    def _blocked(self) -> Path:
        return self._spool / folder.blocked_name(self._next_segment)

    def _fits(self, record: bytes) -> bool:
        try:
            self.write(record)
        except ValueError as full:
            pass_on_if_signalled(full)
            return False
        return True

    def _unmap(self) -> None:
        self.write = _no_room
        mapping, self._mapping = self._mapping, None
        if mapping is not None:
            mapping.close()

    def _advance(self, record_bytes: int) -> bool:
        if record_bytes > _MAX_NOTE_BYTES or time.monotonic() < self._retry_at:
            return False
        deferred: list[tuple[bytes, int]] = []
        try:
            self._deferred = deferred
            # Readers take a segment as final once the next exists, so this one is closed first.
            self._unmap()
            self._map_segment()
        except OSError as error:
            pass_on_if_signalled(error)
            self._retry_at = time.monotonic() + _RETRY_S
            # An empty file needs no room. It lets the shipper remove the full segment.
            with ignoring(OSError):
                os.close(folder.open_file(self._blocked, os.O_WRONLY | os.O_CREAT))
            self._gap = self._gap or Gap(0, "")
            self._gap.why = self.trouble = error.strerror or str(error)
        finally:
            self._deferred = None
        for record, spans in deferred:
            self.overflow(record, spans)
        return self._mapping is not None

    def _map_segment(self) -> None:
        if not make_room(self._spool, self._max_bytes, SEGMENT_BYTES):
            raise OSError("the spool has reached max_spool_bytes")
        path = self._spool / folder.segment_name(self._next_segment)
        draft, blocked = path.with_name(f".{path.name}"), self._blocked
        descriptor = folder.open_file(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        try:
            _allocate(descriptor)
            mapping = mmap.mmap(descriptor, SEGMENT_BYTES)
            for note in [*self._preamble(), *([self._gap] if self._gap else [])]:
                mapping.write(encode_note(note, time.monotonic_ns()))
            self._publish(mapping, str(draft), str(path))
        finally:
            os.close(descriptor)
            folder.remove_file(draft)
        folder.remove_file(blocked)

    def _publish(self, mapping: mmap.mmap, draft: str, path: str) -> None:
        # Taken up first, because a signal's exception can come out of a rename that succeeded.
        gap, self._gap = self._gap, None
        self._mapping, self.write = mapping, mapping.write
        self._next_segment += 1
        try:
            os.replace(draft, path)
        except OSError as error:
            pass_on_if_signalled(error)
            self._unmap()
            self._gap = gap
            self._next_segment -= 1
            raise
