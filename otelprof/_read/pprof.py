"""JAX's device-memory profile, which is a pprof snapshot of live buffers."""

import gzip
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from otelprof._core import attributes as names
from otelprof._core.errors import InputError
from otelprof._core.model import MEMORY_PROFILE_EVENT, Attributes, Lane, Mark, Timeline
from otelprof._read.anchor import EARLIEST_WALL_NS, anchor
from otelprof._read.limits import VALUES, Allowance
from otelprof._read.protos import message_classes, parse_sound
from otelprof._read.protos_wire import split_fields, text_of
from otelprof._read.source import read_whole

MAX_BYTES = 1 << 26
_MOST_SITES = 10
# A sample or a location takes as long to add up as this many values take to read.
_SAMPLE_COST = 4
_LIBRARY = re.compile(r"/jax/_src/|/jaxlib/|/otelprof/_|/contextlib\.py")
_MOST_BYTES = (1 << 63) - 1

# A text is an index into `strings`.
_PROFILE = message_classes(
    {
        "Profile": "1 Type* types, 2 Sample* samples, 4 Location* locations, "
        "5 Function* functions, 6 bytes* strings, 9 int64 time_ns",
        "Type": "2 int64 unit",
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
    data, problems, allowance = read_whole(path, MAX_BYTES)
    if not looks_like(data):
        raise InputError(f"{path}: not a pprof profile")
    profile, lost = _parse(data, allowance)
    try:
        attributes = _summary(profile)
    except ValueError as error:
        cause = "the pprof profile is damaged or cut short" if lost or problems else error
        raise InputError(f"{path}: {cause}") from None
    if lost:
        problems.append("it is damaged or cut short, so only its sound parts were read")
    time_ns = profile.time_ns
    timeline = Timeline(
        marks=[Mark(MEMORY_PROFILE_EVENT, time_ns, Lane(), attributes)], problems=problems
    )
    if time_ns < EARLIEST_WALL_NS:
        anchor([timeline], path)
    return [timeline]


def memory_profile_attributes(data: bytes) -> Attributes:
    """Bytes by device and the largest allocation sites, from `jax.profiler`'s own bytes."""
    allowance = Allowance(Path("a memory profile"), compressed_bytes=len(data))
    data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    return _summary(_parse(data, allowance)[0])


def _parse(data: bytes, allowance: Allowance) -> tuple[Any, int]:
    # Counted before protobuf makes them. A value takes at least two bytes, and usually many more.
    allowance.spend(VALUES, len(data) // 3)
    profile, lost = parse_sound(_PROFILE, data, allowance)
    allowance.spend(VALUES, _SAMPLE_COST * (len(profile.samples) + len(profile.locations)))
    return profile, lost


def _summary(profile: Any) -> Attributes:
    texts = defaultdict(str, enumerate(map(text_of, profile.strings)))
    # Where several columns count bytes, the last is what is in use.
    columns = {texts[kind.unit]: index for index, kind in enumerate(profile.types)}
    if "bytes" not in columns:
        raise ValueError("a pprof profile that counts no bytes; only memory profiles can be read")
    places = _places(profile, texts)
    by_device: Counter[str] = Counter()
    by_site: Counter[str] = Counter()
    buffers = executable_bytes = 0
    for sample in profile.samples:
        values = dict(enumerate(max(value, 0) for value in sample.values))
        size = values.get(columns["bytes"], 0)
        labels = {texts[label.key]: texts[label.text] for label in sample.labels}
        if labels.get("kind") == "executable":
            executable_bytes += size
            continue
        buffers += values.get(columns.get("count", -1), 0)
        by_device[labels.get("device") or "unknown"] += size
        stack = [place for location in sample.locations for place in places.get(location, ())]
        by_site[min(stack, key=_is_library, default="unknown")] += size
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


def _places(profile: Any, texts: dict[int, str]) -> dict[int, list[str]]:
    """For each location, its innermost line of the user's, or else of a library's."""
    functions = {f.id: f"{texts[f.name]} ({texts[f.file]}" for f in profile.functions}
    places = {}
    for location in profile.locations:
        known = (line for line in location.lines if line.function in functions)
        lines = [f"{functions[line.function]}:{line.number})" for line in known]
        places[location.id] = sorted(lines, key=_is_library)[:1]
    return places


def _is_library(place: str) -> bool:
    """Every stack ends inside JAX. The line that matters is the one that called it."""
    return _LIBRARY.search(place) is not None
