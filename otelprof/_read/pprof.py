"""JAX's device-memory profile, which is a pprof snapshot of live buffers."""

import gzip
from collections import Counter
from pathlib import Path
from typing import Any

from otelprof import _attributes_jax as heap
from otelprof._errors import InputError
from otelprof._model import Attributes, Lane, Mark, Timeline
from otelprof._read.anchor import EARLIEST_WALL_NS, anchor
from otelprof._read.protos import message_classes, parse_sound, split_fields, text_of
from otelprof._read.whole import read_whole

EVENT = "device_memory_profile"
MAX_BYTES = 1 << 28
_MOST_SITES = 10
_MOST_BYTES = (1 << 63) - 1

_PROFILE = message_classes(
    {
        "Profile": "1 Type* types, 2 Sample* samples, 4 Location* locations, "
        "5 Function* functions, 6 bytes* strings, 9 int64 time_ns",
        "Type": "1 int64 name, 2 int64 unit",
        "Sample": "1 uint64* locations, 2 int64* values, 3 Label* labels",
        "Label": "1 int64 key, 2 int64 text",
        "Location": "1 uint64 id, 4 Line* lines",
        "Line": "1 uint64 function, 2 int64 number",
        "Function": "1 uint64 id, 2 int64 name, 4 int64 file",
    }
)["Profile"]
_SAMPLE_TYPE_TAG = 0x0A
_TAGS = {number << 3 | 2 for number in (1, 2, 3, 4, 5, 6, 11, 13)} | {
    number << 3 for number in (7, 8, 9, 10, 12, 13, 14, 15)
}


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
    data, problems = read_whole(path, MAX_BYTES)
    if not looks_like(data):
        raise InputError(f"{path}: not a pprof profile")
    profile, lost = parse_sound(_PROFILE, data)
    try:
        attributes = _summary(profile)
    except ValueError as error:
        cause = "the pprof profile is damaged or cut short" if lost or problems else error
        raise InputError(f"{path}: {cause}") from None
    if lost:
        problems.append("it is damaged or cut short, so only its sound parts were read")
    timeline = Timeline(marks=[Mark(EVENT, profile.time_ns, Lane(), attributes)], problems=problems)
    if profile.time_ns < EARLIEST_WALL_NS:
        anchor(timeline, path)
    return [timeline]


def memory_profile_attributes(data: bytes) -> Attributes:
    """Bytes by device and the largest allocation sites, from `jax.profiler`'s own bytes."""
    return _summary(_PROFILE.FromString(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data))


def _summary(profile: Any) -> Attributes:
    strings = dict(enumerate(map(text_of, profile.strings)))
    # Where several columns count bytes, the last is what is in use.
    columns = {strings.get(kind.unit): index for index, kind in enumerate(profile.types)}
    if "bytes" not in columns:
        raise ValueError("a pprof profile that counts no bytes; only memory profiles can be read")
    places = _places(profile, strings)
    by_device: Counter[str] = Counter()
    by_site: Counter[str] = Counter()
    buffers = executable_bytes = 0
    for sample in profile.samples:
        values = {index: max(value, 0) for index, value in enumerate(sample.values)}
        size = values.get(columns["bytes"], 0)
        labels = {strings.get(label.key): strings.get(label.text) for label in sample.labels}
        if labels.get("kind") == "executable":
            executable_bytes += size
            continue
        buffers += values.get(columns.get("count", -1), 0)
        by_device[labels.get("device") or "unknown"] += size
        stack = [place for location in sample.locations for place in places.get(location, ())]
        by_site[
            next((p for p in stack if not _is_library(p)), stack[0] if stack else "unknown")
        ] += size
    devices, sites = sorted(by_device.items()), by_site.most_common(_MOST_SITES)
    return (
        (heap.HEAP_BYTES, min(by_device.total(), _MOST_BYTES)),
        (heap.HEAP_BUFFERS, min(buffers, _MOST_BYTES)),
        (heap.HEAP_EXECUTABLE_BYTES, min(executable_bytes, _MOST_BYTES)),
        (heap.HEAP_DEVICES, tuple(device for device, _ in devices)),
        (heap.HEAP_DEVICE_BYTES, tuple(min(size, _MOST_BYTES) for _, size in devices)),
        (heap.HEAP_SITES, tuple(site for site, _ in sites)),
        (heap.HEAP_SITE_BYTES, tuple(min(size, _MOST_BYTES) for _, size in sites)),
    )


def _places(profile: Any, strings: dict[int, str]) -> dict[int, list[str]]:
    """Each location as `function (file:line)`, innermost first."""
    functions = {
        function.id: f"{strings.get(function.name, '')} ({strings.get(function.file, '')}"
        for function in profile.functions
    }
    return {
        location.id: [
            f"{functions[line.function]}:{line.number})"
            for line in location.lines
            if line.function in functions
        ]
        for location in profile.locations
    }


def _is_library(place: str) -> bool:
    """Every stack ends inside JAX. The line that matters is the one that called it."""
    return any(
        part in place for part in ("/jax/_src/", "/jaxlib/", "/otelprof/_", "/contextlib.py")
    )
