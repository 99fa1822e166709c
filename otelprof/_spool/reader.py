"""Follows a journal's segments while the job writes them."""

import os
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct, field

from otelprof._spool import folder
from otelprof._spool.records import (
    BEGIN,
    END,
    HEAD,
    NEXT_STEP,
    NOTE,
    SEGMENT_BYTES,
    TYPE_BITS,
    Gap,
    Note,
)

# A note, or the tag of a record that has none. Then the latter's second word, and the time.
Record = tuple[Note | int, int, int]

_TYPE_MASK = (1 << TYPE_BITS) - 1
_EMPTY_HEAD = bytes(HEAD.size)
_CHUNK_BYTES = 128 << 10
_FAR_BYTES = _CHUNK_BYTES // 2
_MAX_TAG = 1 << 16
_FAR_NS = 30 * 86_400 * 10**9
_decode = msgspec.msgpack.Decoder(Note).decode


class Position(Struct):
    # None until a segment is seen: a spool that was made again does not start at zero.
    segment: int | None = field(name="segment", default=None)
    offset: int = field(name="offset", default=0)
    last_ns: int = field(name="last_ns", default=0)


def _note_at(data: bytes, offset: int) -> tuple[Note, int] | None:
    """A whole note, and where the next record starts."""
    tag, checksum, time_ns = HEAD.unpack_from(data, offset)
    start, length = offset + HEAD.size, tag >> TYPE_BITS
    if tag & _TYPE_MASK != NOTE or not time_ns or not 0 < length <= len(data) - start:
        return None
    payload = data[start : start + length]
    if zlib.crc32(payload) != checksum:
        return None
    try:
        return _decode(payload), start + length + -length % HEAD.size
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def parse(data: bytes, near_ns: int) -> tuple[list[Record], int]:
    """The whole records at the start of `data`, and their length. `near_ns` came just before."""
    records: list[Record] = []
    offset, last, unpack = 0, len(data) - HEAD.size, HEAD.unpack_from
    while offset <= last:
        head = unpack(data, offset)
        if BEGIN <= head[0] & _TYPE_MASK <= END or head[0] == NEXT_STEP:
            # These have no checksum, so they have to be plausible.
            if not (
                head[0] < _MAX_TAG and head[1] and head[2] and abs(head[2] - near_ns) < _FAR_NS
            ):
                break
            records.append(head)
            offset += HEAD.size
        elif found := _note_at(data, offset):
            records.append((found[0], 0, head[2]))
            offset, near_ns = found[1], head[2]
        else:
            break
    return records, offset


def _next_note(data: bytes) -> int | None:
    """Where reading can go on after damage. Only a note has a checksum to prove that."""
    used = len(data.rstrip(b"\0"))
    offsets = range(HEAD.size, min(used, len(data) - HEAD.size + 1), HEAD.size)
    return next((offset for offset in offsets if _note_at(data, offset)), None)


def _damage(skipped: bytes) -> Record:
    # An estimate: a plain range is two records.
    spans = max(len(skipped.strip(b"\0")) // (2 * HEAD.size), 1)
    return Gap(spans, "a damaged part of the journal was skipped"), 0, 0


class JournalReader:
    def __init__(self, spool: Path, position: Position) -> None:
        self._spool = spool
        self.position = position
        # The job has no room for its next segment, so its silence says nothing.
        self.blocked = False
        # The last read left more that can be read at once.
        self.behind = False

    def read(self, job_ended: bool) -> list[Record]:
        """Some more records, or none once all are read. `job_ended` was known before this call."""
        before = self.position.segment, self.position.offset
        records = self._read(job_ended)
        if records and records[-1][2]:
            self.position.last_ns = records[-1][2]
        far = self.position.segment != before[0] or self.position.offset - before[1] > _FAR_BYTES
        self.behind = bool(records) and (job_ended or far)
        return records

    def _read(self, job_ended: bool) -> list[Record]:
        position = self.position
        while True:
            if position.segment is not None and (records := self._take(position.segment)):
                self.blocked = False
                return records
            # Listed before the last look at this segment, which is final if another follows.
            names = self._names()
            numbers = folder.numbers_in(names, folder.SEGMENT_PREFIX)
            if position.segment is None:
                if not numbers:
                    self.blocked = bool(folder.numbers_in(names, folder.BLOCKED_PREFIX))
                    return []
                position.segment = numbers[0]
                continue
            segment = position.segment
            following = next((number for number in numbers if number > segment), None)
            self.blocked = following is None and folder.blocked_name(segment) in names
            if following is None and folder.blocked_name(segment + 1) in names:
                following = segment + 1
            if records := self._take_rest(segment, final=job_ended or following is not None):
                self.blocked = False
                return records
            if following is None:
                return []
            if segment not in numbers and self._take(segment, peek=True):
                continue  # It was made while the folder was being listed.
            position.segment, position.offset = following, 0
            if following > segment + 1 or segment not in numbers:
                return [(Gap(1, "a segment of the journal was deleted"), 0, 0)]

    @property
    def has_read_segments(self) -> bool:
        numbers = folder.numbers_in(self._names(), folder.SEGMENT_PREFIX)
        return any(number < (self.position.segment or 0) for number in numbers)

    def remove_read_segments(self, last_too: bool) -> None:
        for number in folder.numbers_in(self._names(), folder.SEGMENT_PREFIX):
            if last_too or number < (self.position.segment or 0):
                folder.remove_file(self._spool / folder.segment_name(number))

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._spool)
        except OSError:
            return []

    def _bytes(self, segment: int, size: int) -> bytes:
        try:
            descriptor = folder.open_file(self._spool / folder.segment_name(segment))
        except OSError:
            return b""
        try:
            return os.pread(descriptor, size, self.position.offset)
        finally:
            os.close(descriptor)

    def _take(self, segment: int, peek: bool = False) -> list[Record]:
        records, length = parse(self._bytes(segment, _CHUNK_BYTES), self.position.last_ns)
        if not peek:
            self.position.offset += length
        return records

    def _take_rest(self, segment: int, final: bool) -> list[Record]:
        """Get past what stopped `_take`: a large note, one being written, or damage."""
        if not final and self._bytes(segment, HEAD.size) in (b"", _EMPTY_HEAD):
            return []
        data = self._bytes(segment, SEGMENT_BYTES)
        records, length = parse(data, self.position.last_ns)
        if not records and data.strip(b"\0"):
            resume = _next_note(data)
            if resume is None and not final:
                return []
            # Records are written in order, so with a later one seen, this one is as it will stay.
            records, length = parse(self._bytes(segment, SEGMENT_BYTES), self.position.last_ns)
            if not records:
                length = resume or len(data)
                records = [_damage(data[:length])]
        self.position.offset += length
        return records
