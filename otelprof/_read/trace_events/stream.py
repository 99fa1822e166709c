"""The events of a Trace Event file, a chunk at a time, however it is laid out or damaged.

A chunk is cut between two events and decoded in one call. If that fails, its events are decoded
one by one, and only those that fail again go to the lenient parser.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from otelprof._core.errors import InputError
from otelprof._read.limits import (
    EVENTS,
    MAX_EVENT_VALUES,
    VALUES,
    Allowance,
    PastLimit,
    count_values,
)
from otelprof._read.source import Source
from otelprof._read.trace_events.header import Header
from otelprof._read.trace_events.lenient_json import (
    FAULTS,
    MAX_DEPTH,
    Malformed,
    Parser,
    TooDeep,
    TooLarge,
    Unfinished,
)

# Small enough for a chunk's events to stay in the processor's cache.
CHUNK_BYTES = 128 << 10
# For one event, and for what stands before or after the array of events.
MAX_PART_BYTES = 32 << 20

ABSENT = Raw(b"null")
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
# Cannot match inside a valid string, whose quotes are escaped. Can match inside an event's args.
_BOUNDARY = re.compile(rb'\}(?=\s*(?:,\s*)?\{\s*"[^"\\\n]{1,40}"\s*:)')
# Slower and surer, for finding the way again after damage.
_EVENT_START = re.compile(rb'\{(?:[^{}"]*"[^"]*"){0,24}?[^{}"]*"(?:ph|ts|args)"\s*:')
_EVENTS_END = re.compile(rb'\}\s*(?=\]\s*(?:,\s*"\w+"\s*:|\}\s*\Z|\Z))')
_GAP = re.compile(rb"[\s,\0]*")
_OVERLAP_BYTES = 16 << 10
# An event that must be decoded by itself counts as this many more values.
_SINGLE_EVENT_COST = 8


class Event(Struct, gc=False, forbid_unknown_fields=True):
    """`Raw` fields are never decoded for an event that is like one seen before."""

    ph: str = ""
    cat: str = ""
    name: Raw = ABSENT
    pid: Raw = ABSENT
    tid: Raw = ABSENT
    ts: Raw = ABSENT
    dur: float = 0.0
    args: dict[str, Raw] = {}
    id: Raw = ABSENT
    id2: Raw = ABSENT
    # Known, and of no use in a span.
    bp: Raw = ABSENT
    s: Raw = ABSENT
    tts: Raw = ABSENT
    tdur: Raw = ABSENT
    cname: Raw = ABSENT


_decode_events = msgspec.json.Decoder(list[Event]).decode
_decode_event = msgspec.json.Decoder(Event).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


class EventStream:
    """Iterate for batches of events. `header` holds the other top-level fields after that."""

    def __init__(self, source: Source) -> None:
        self.header = Header(source.allowance)
        self.repaired = 0
        self.unreadable = 0
        self.too_deep = 0
        self.too_large = 0
        self.cut_short = False
        self.not_utf8 = False
        self._source, self._allowance = source, source.allowance
        self._data = source.read(CHUNK_BYTES)
        self._position = 0
        self._ended = False
        while not self._data.strip() and self._read_more():
            pass
        self._data = self._data.lstrip()
        self._bare = self._data.startswith(b"[")
        self._position = 1 if self._bare else self._read_header()

    def __iter__(self) -> Iterator[list[Event]]:
        while True:
            self._skip_gap()
            if self._data[self._position : self._position + 1] == b"]":
                self._read_trailer()
                return
            cut = self._last_boundary()
            if not cut and self._is_full():
                self.too_large += 1
                self._skip_event()
                continue
            if not cut and self._search_further():
                continue
            if self._position == len(self._data):
                self.cut_short |= not self._bare  # The format lets a bare array stay open.
                return
            chunk = b"".join((b"[", memoryview(self._data)[self._position : cut], b"]"))
            self._check_encoding(chunk)
            try:
                events = [] if self._has_too_many_values(cut) else _decode_events(chunk)
            except FAULTS:
                events = []
            if events:
                self._position = cut
                self._read_more()
            else:
                events = self._one_by_one(cut or len(self._data))
            self._allowance.spend(EVENTS, len(events))
            yield events

    def _has_too_many_values(self, end: int) -> bool:
        """Whether the text from here to `end` is more than one event may hold."""
        start = self._position
        return (
            end - start > MAX_EVENT_VALUES
            and count_values(self._data, start, end) > MAX_EVENT_VALUES
        )

    def _search_further(self) -> bool:
        """Read more, as what is held has no end of an event. The search slows at each bracket."""
        held = len(self._data) - self._position
        if not self._read_more():
            return False
        self._allowance.spend(VALUES, count_values(self._data, held) + self._data.count(b"}", held))
        return True

    def _check_encoding(self, part: bytes) -> None:
        if not (self.not_utf8 or part.isascii()):
            try:
                part.decode()
            except UnicodeError:
                self.not_utf8 = True

    def _is_full(self) -> bool:
        return len(self._data) - self._position > MAX_PART_BYTES

    def _read_more(self) -> bool:
        """Forget what was consumed and add a chunk, or as much again as is held."""
        held = len(self._data) - self._position
        if held > MAX_PART_BYTES:
            return False
        size = max(min(held, MAX_PART_BYTES - held), CHUNK_BYTES)
        more = b"" if self._ended else self._source.read(size)
        self._ended = not more
        if more:
            self._data = self._data[self._position :] + more
            self._position = 0
        return bool(more)

    def _skip_gap(self) -> None:
        if gap := _GAP.match(self._data, self._position):
            self._position = gap.end()

    def _last_boundary(self) -> int:
        for start in (max(len(self._data) - 2048, self._position), self._position):
            if ends := [match.end() for match in _BOUNDARY.finditer(self._data, start)]:
                return ends[-1]
        return 0

    def _next_boundary(self, start: int) -> int:
        match = _BOUNDARY.search(self._data, start)
        return match.end() if match else len(self._data)

    def _one_by_one(self, cut: int) -> list[Event]:
        events: list[Event] = []
        data, end, rounds = self._data, 0, 0
        while self._data is data and rounds < 4096:
            self._skip_gap()
            start = self._position
            if start >= cut or data[start] == ord("]"):
                break
            if end <= start:
                end = self._next_boundary(start)
                if self._has_too_many_values(end) and (
                    last := _EVENTS_END.search(data, start, end)
                ):
                    end = last.end()  # The rest may be the fields that follow the events.
                if self._has_too_many_values(end):
                    self.too_large += 1
                    self._skip_event()
                    end = 0
                    continue
            piece = memoryview(data)[start:end]
            try:
                events.append(_decode_event(piece))
                self._position = end
            except FAULTS:
                try:
                    fields = _decode_fields(piece)
                    self._position = end
                except FAULTS:
                    fields = self._salvage(end)
                if fields:
                    try:
                        events.append(_tidy(fields, self._allowance))
                    except PastLimit:
                        raise
                    except FAULTS:
                        self.unreadable += 1
            self._allowance.spend(VALUES, _SINGLE_EVENT_COST)
            rounds += 1
        return events

    def _salvage(self, end: int) -> dict[str, Raw]:
        """The fields of the event at hand. None if it is lost, or if more had to be read first."""
        start, size = self._position, len(self._data)
        while True:
            parser = Parser(self._data, start, end, self._allowance)
            try:
                value = parser.event()
                break
            except TooLarge:
                self.too_large += 1
            except TooDeep:
                self.too_deep += 1
            except Malformed as error:
                if isinstance(error, Unfinished) and end < size:
                    end = self._next_boundary(min(2 * end - start, size))
                    continue
                following = _EVENT_START.search(self._data, start + 1)
                if (end == size or not following) and self._read_more():
                    return {}
                if (limit := following.start() if following else size) > end:
                    end = limit  # What looked like a boundary was inside it.
                    continue
                self.unreadable += 1
            self._skip_event()
            return {}
        self._position = max(parser.position, start + 1)
        if not isinstance(value, dict):
            # In the middle of a broken event, a stray `]` would pass for the end of them all.
            self.unreadable += 1
            self._position = start
            self._skip_event()
            return {}
        self._check_encoding(self._data[start : self._position])
        self.repaired += parser.repaired
        return {key: Raw(_encode(item)) for key, item in value.items()}

    def _skip_event(self) -> None:
        """Go on to the next event, else to the end of the array, else to the end of the file."""
        self._position += 1
        while not (following := _EVENT_START.search(self._data, self._position)):
            if len(self._data) - self._position > MAX_PART_BYTES // 2:
                self._position = len(self._data) - _OVERLAP_BYTES
            if not self._search_further():
                last = _EVENTS_END.search(self._data, max(self._position - 1, 0))
                self._position = last.end() if last else len(self._data)
                self.cut_short |= not (last or self._data.rstrip().endswith(b"]"))
                return
        self._position = following.start()

    def _read_header(self) -> int:
        while not (key := _EVENTS_KEY.search(self._data)):
            if self._is_full():
                raise InputError(
                    f"{self._source.path}: it has no traceEvents array within "
                    f"{MAX_PART_BYTES >> 20} MiB, the limit for a header"
                )
            if not self._read_more():
                cause = self._source.damage or "it is cut short or is other JSON"
                raise InputError(f"{self._source.path}: it has no traceEvents array: {cause}")
        self.header.add_before(self._data[: key.start()])
        return key.end()

    def _read_trailer(self) -> None:
        trailer = self._data[self._position + 1 :] + self._source.read(MAX_PART_BYTES)
        if self._bare:
            self.header.add_surplus(trailer)
        else:
            self.header.add_after(trailer)


def _tidy(fields: dict[str, Raw], allowance: Allowance) -> Event:
    """An event from fields of unexpected names or types. What has no place goes into its args."""
    args: dict[str, Raw] = {}
    if (given := fields.pop("args", ABSENT)) != ABSENT:
        try:
            args = _decode_fields(given)
        except msgspec.ValidationError:
            args = {"args": given}
        except UnicodeError:
            args = {key: Raw(_encode(item)) for key, item in _lenient(given, allowance).items()}
    event = Event(args=args)
    for key, raw in fields.items():
        if key in ("ph", "cat"):
            setattr(event, key, text_of(raw))
        elif key == "dur":
            try:
                event.dur = float(text_of(raw) or 0)
            except ValueError:
                event.dur = float("nan")
        elif key in Event.__struct_fields__:
            setattr(event, key, raw)
        else:
            args.setdefault(key, raw)
    return event


def _lenient(raw: Raw, allowance: Allowance) -> Any:
    with suppress(Malformed):
        return Parser(bytes(raw), 0, len(raw), allowance).event()
    raise ValueError(f"nested past {MAX_DEPTH} levels")


def value_of(raw: Raw) -> Any:
    """A field's value. One that Python cannot hold, such as 1e999, comes back as its text."""
    try:
        return msgspec.json.decode(raw)
    except FAULTS:
        text = bytes(raw).decode(errors="replace")
        return text if (mended := text.encode()) == bytes(raw) else value_of(Raw(mended))


def text_of(raw: Raw) -> str:
    """A string field's value, or any other field as it was written."""
    if raw == ABSENT:
        return ""
    written = bytes(raw)
    return str(value_of(raw)) if written.startswith(b'"') else written.decode(errors="replace")
