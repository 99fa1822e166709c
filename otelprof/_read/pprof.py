"""JAX's device-memory profile, which is a pprof snapshot of live buffers."""

import gzip
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from otelprof._core import attributes as names
from otelprof._core.errors import InputError
from otelprof._core.model import MEMORY_PROFILE_EVENT, Attributes, Lane, Mark, Timeline
from otelprof._read.anchor import EARLIEST_WALL_NS, anchor
from otelprof._read.limits import VALUES, PastLimit
from otelprof._read.protos_wire import (
    Fields,
    blobs,
    decode,
    integer,
    integers,
    split_fields,
    text_of,
)
from otelprof._read.source import read_whole

MAX_BYTES = 1 << 26
_MOST_SITES = 10
_MOST_BYTES = (1 << 63) - 1

# Field numbers, message by message.
_TYPES, _SAMPLES, _LOCATIONS, _FUNCTIONS, _STRINGS, _TIME_NS = 1, 2, 4, 5, 6, 9
_TYPE_UNIT = 2
_SAMPLE_LOCATIONS, _SAMPLE_VALUES, _SAMPLE_LABELS = 1, 2, 3
_LABEL_KEY, _LABEL_TEXT = 1, 2
_LOCATION_ID, _LOCATION_LINES = 1, 4
_LINE_FUNCTION, _LINE_NUMBER = 1, 2
_FUNCTION_ID, _FUNCTION_NAME, _FUNCTION_FILE = 1, 2, 4

_SAMPLE_TYPE_TAG = 0x0A
_TAGS = {number << 3 | 2 for number in (1, 2, 3, 4, 5, 6, 11, 13)} | {
    number << 3 for number in (7, 8, 9, 10, 12, 13, 14, 15)
}


class _Profile:
    def __init__(self, data: bytes, spend: Callable[[int], None] = lambda _: None) -> None:
        self._spend = spend
        self.fields, sound = decode(data, spend)
        self.damaged = not sound
        self._strings = dict(enumerate(map(text_of, blobs(self.fields, _STRINGS))))

    def messages(self, fields: Fields, number: int) -> list[Fields]:
        decoded = [decode(blob, self._spend) for blob in blobs(fields, number)]
        self.damaged |= not all(sound for _, sound in decoded)
        return [message for message, sound in decoded if sound]

    def text(self, fields: Fields, number: int) -> str:
        return self._strings.get(integer(fields, number), "")


def looks_like(head: bytes) -> bool:
    fields = [(tag, field) for tag, field, whole in split_fields(head[:4096]) if whole]
    # A sample type is two small indexes into the string table.
    types = [field for tag, field in fields if tag == _SAMPLE_TYPE_TAG]
    return (
        bool(types)
        and all(tag in _TAGS for tag, _ in fields)
        and all(len(field) <= 12 and field[2:3] == b"\x08" for field in types)
    )


def read_pprof(path: Path) -> list[Timeline]:
    data, problems, allowance = read_whole(path, MAX_BYTES)
    if not looks_like(data):
        raise InputError(f"{path}: not a pprof profile")
    profile = _Profile(data, partial(allowance.spend, VALUES))
    try:
        attributes = _summary(profile)
    except PastLimit:
        raise
    except ValueError as error:
        damaged = profile.damaged or problems
        cause = "the pprof profile is damaged or cut short" if damaged else error
        raise InputError(f"{path}: {cause}") from None
    if profile.damaged:
        problems.append("it is damaged or cut short, so only its sound parts were read")
    time_ns = integer(profile.fields, _TIME_NS)
    timeline = Timeline(
        marks=[Mark(MEMORY_PROFILE_EVENT, time_ns, Lane(), attributes)], problems=problems
    )
    if time_ns < EARLIEST_WALL_NS:
        anchor([timeline], path)
    return [timeline]


def memory_profile_attributes(data: bytes) -> Attributes:
    """Bytes by device and the largest allocation sites, from `jax.profiler`'s own bytes."""
    return _summary(_Profile(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data))


def _summary(profile: _Profile) -> Attributes:
    types = profile.messages(profile.fields, _TYPES)
    # Where several columns count bytes, the last is what is in use.
    columns = {profile.text(kind, _TYPE_UNIT): index for index, kind in enumerate(types)}
    if "bytes" not in columns:
        raise ValueError("a pprof profile that counts no bytes; only memory profiles can be read")
    # Of a location's lines, only the innermost and the user's innermost can be chosen.
    places = {
        location: lines[:1] + [line for line in lines if not _is_library(line)][:1]
        for location, lines in _places(profile).items()
    }
    by_device: Counter[str] = Counter()
    by_site: Counter[str] = Counter()
    buffers = executable_bytes = 0
    for sample in profile.messages(profile.fields, _SAMPLES):
        values = dict(enumerate(max(value, 0) for value in integers(sample, _SAMPLE_VALUES)))
        size = values.get(columns["bytes"], 0)
        labels = {
            profile.text(label, _LABEL_KEY): profile.text(label, _LABEL_TEXT)
            for label in profile.messages(sample, _SAMPLE_LABELS)
        }
        if labels.get("kind") == "executable":
            executable_bytes += size
            continue
        buffers += values.get(columns.get("count", -1), 0)
        by_device[labels.get("device") or "unknown"] += size
        locations = integers(sample, _SAMPLE_LOCATIONS)
        stack = [place for location in locations for place in places.get(location, ())]
        by_site[
            next((p for p in stack if not _is_library(p)), stack[0] if stack else "unknown")
        ] += size
    devices, sites = sorted(by_device.items()), by_site.most_common(_MOST_SITES)
    return (
        (names.HEAP_BYTES, min(by_device.total(), _MOST_BYTES)),
        (names.HEAP_BUFFERS, min(buffers, _MOST_BYTES)),
        (names.HEAP_EXECUTABLE_BYTES, min(executable_bytes, _MOST_BYTES)),
        (names.HEAP_DEVICES, tuple(device for device, _ in devices)),
        (names.HEAP_DEVICE_BYTES, tuple(min(size, _MOST_BYTES) for _, size in devices)),
        (names.HEAP_SITES, tuple(site for site, _ in sites)),
        (names.HEAP_SITE_BYTES, tuple(min(size, _MOST_BYTES) for _, size in sites)),
    )


def _places(profile: _Profile) -> dict[int, list[str]]:
    """Each location as `function (file:line)`, innermost first."""
    functions = {
        integer(function, _FUNCTION_ID): (
            f"{profile.text(function, _FUNCTION_NAME)} ({profile.text(function, _FUNCTION_FILE)}"
        )
        for function in profile.messages(profile.fields, _FUNCTIONS)
    }
    return {
        integer(location, _LOCATION_ID): [
            f"{function}:{integer(line, _LINE_NUMBER)})"
            for line in profile.messages(location, _LOCATION_LINES)
            if (function := functions.get(integer(line, _LINE_FUNCTION)))
        ]
        for location in profile.messages(profile.fields, _LOCATIONS)
    }


def _is_library(place: str) -> bool:
    """Every stack ends inside JAX. The line that matters is the one that called it."""
    return any(
        part in place for part in ("/jax/_src/", "/jaxlib/", "/otelprof/_", "/contextlib.py")
    )
