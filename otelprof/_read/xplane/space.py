"""An XSpace protobuf as plain objects, keeping all that is sound in a damaged one."""

import math
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from otelprof._core.model import Scalar
from otelprof._read.limits import EVENTS, LINES, PLANES, VALUES, Allowance
from otelprof._read.protos import message_classes, parse_sound
from otelprof._read.protos_wire import text_of

Stats = dict[str, Scalar]

# Planes and lines are parsed one at a time, which bounds both memory and what damage costs.
_CLASSES = message_classes(
    {
        "Space": "1 bytes* planes, 2 bytes* errors, 3 bytes* warnings, 4 bytes* hostnames",
        "Plane": "2 bytes name, 3 bytes* lines, 4 EventEntry* events, 5 StatEntry* stat_names, "
        "6 Stat* stats",
        "EventEntry": "1 int64 key, 2 EventType value",
        "EventType": "2 bytes name, 4 bytes display_name, 5 Stat* stats",
        "StatEntry": "1 int64 key, 2 StatType value",
        "StatType": "2 bytes name",
        "Line": "1 int64 id, 2 bytes name, 3 int64 timestamp_ns, 4 Event* events",
        "Event": "1 int64 type, 2 int64 offset_ps, 3 int64 duration_ps, 4 Stat* stats",
        "Stat": "1 int64 type, 2 double| real, 3 uint64| unsigned, 4 int64| signed, 5 bytes| text, "
        "6 bytes| blob, 7 uint64| reference",
    }
)
_PROGRAM = re.compile(r"\((\d{1,20})\)\Z")
_LAST_NS = (1 << 63) - 1


class EventType(Struct, eq=False):
    name: str
    display_name: str
    stats: Stats


class Event(Struct, eq=False, gc=False):
    type: EventType
    start_ns: int
    end_ns: int
    stats: Stats


class Line(Struct):
    id: int
    name: str
    events: list[Event]


class Plane:
    def __init__(self, space: "Space", data: bytes) -> None:
        self._space = space
        self._message = space.parse("Plane", data)
        space.allowance.spend(LINES, len(self._message.lines))
        space.allowance.spend(EVENTS, len(self._message.events) + len(self._message.stat_names))
        self._stat_names = {row.key: text_of(row.value.name) for row in self._message.stat_names}
        self.name = text_of(self._message.name)
        self.stats = self._stats(self._message.stats)

    def programs(self) -> Iterator[tuple[int, bytes]]:
        """The id and serialized `HloProto` of each program that this plane describes."""
        for row in self._message.events:
            self._space.allowance.spend(VALUES, len(row.value.stats))
            for stat in row.value.stats:
                if self._stat_names.get(stat.type) == "Hlo Proto":
                    named = _PROGRAM.search(text_of(row.value.name))
                    yield int(named[1]) if named else row.key, stat.blob

    def lines(self, epoch_ns: int) -> Iterator[Line]:
        types = {
            row.key: EventType(
                text_of(row.value.name),
                text_of(row.value.display_name),
                self._stats(row.value.stats),
            )
            for row in self._message.events
        }
        for data in self._message.lines:
            line = self._space.parse("Line", data)
            self._space.allowance.spend(EVENTS, len(line.events))
            # Lines count from the start of the profile, except in some that are already absolute.
            base_ns = line.timestamp_ns + (epoch_ns if line.timestamp_ns < epoch_ns // 2 else 0)
            events: list[Event] = []
            for event in line.events:
                offset_ps, duration_ps = event.offset_ps, event.duration_ps
                start_ns = base_ns + offset_ps // 1000
                end_ns = base_ns + (offset_ps + duration_ps) // 1000
                if (
                    event.type not in types
                    or duration_ps < 0
                    or not 0 <= start_ns <= end_ns < _LAST_NS
                ):
                    self._space.drop(len(events))
                else:
                    stats = self._stats(event.stats) if event.stats else {}
                    events.append(Event(types[event.type], start_ns, end_ns, stats))
            self._space.sound += len(events)
            events.sort(key=lambda event: (event.start_ns, -event.end_ns))
            yield Line(line.id, text_of(line.name), events)

    def _stats(self, stats: Any) -> Stats:
        self._space.allowance.spend(VALUES, len(stats))
        found: Stats = {}
        for stat in stats:
            name, field = self._stat_names.get(stat.type), stat.WhichOneof("value")
            if not name or field in (None, "blob"):
                continue
            value = getattr(stat, field)
            if field == "text":
                value = text_of(value)
            elif field == "reference":
                value = self._stat_names.get(value, "")
            elif not math.isfinite(value) or (field == "unsigned" and value > _LAST_NS):
                value = str(value)
            found[name] = value
        return found


class Space:
    def __init__(self, data: bytes, allowance: Allowance) -> None:
        self.allowance = allowance
        self.damaged = False
        self.dropped = self.sound = 0
        message = self.parse("Space", data)
        allowance.spend(PLANES, len(message.planes))
        allowance.spend(
            VALUES, len(message.hostnames) + len(message.errors) + len(message.warnings)
        )
        self.planes = [Plane(self, plane) for plane in message.planes]
        self.hosts = [text_of(host) for host in message.hostnames]
        self.complaints = [text_of(text) for text in (*message.errors, *message.warnings)]

    def parse(self, kind: str, data: bytes) -> Any:
        message, lost = parse_sound(_CLASSES[kind], data, self.allowance)
        self.damaged |= lost > 0
        if kind == "Line":
            self.dropped += lost
        return message

    def drop(self, sound_in_line: int) -> None:
        self.dropped += 1
        self.allowance.check_damage("or empty events", self.dropped, self.sound + sound_in_line)

    def stat(self, name: str) -> Scalar | None:
        return next((plane.stats[name] for plane in self.planes if name in plane.stats), None)


def id_of(value: Scalar | None) -> int | None:
    """A 64-bit id, which producers write as signed, unsigned or text."""
    try:
        return None if value is None else int(value) % (1 << 64)
    except ValueError:
        return None
