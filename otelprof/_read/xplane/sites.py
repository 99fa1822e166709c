"""Turning an XPlane event's name and stats into a slice with our attributes."""

import re
from functools import cache

from otelprof._core import attributes as names
from otelprof._core.model import Attributes, Detail, Kind, Lane, Site, Slice, Value
from otelprof._read.names import split_volatile
from otelprof._read.xplane import hlo
from otelprof._read.xplane.space import Event, Space, Stats, id_of

_RENAMED = {
    "hlo_op": names.HLO_OP,
    "hlo_module": names.HLO_MODULE,
    "tf_op": names.HLO_SCOPE,
    "flops": names.FLOPS,
    "source_stack": names.CODE_STACK,
    "bytes_allocated": names.MEMORY_ALLOCATED,
    "bytes_reserved": names.MEMORY_RESERVED,
    "allocation_bytes": names.MEMORY_BYTES,
}
# Links and copies of the time, which the span's parent and its own times already say.
_REDUNDANT = frozenset(
    {"correlation_id", "device_offset_ps", "device_duration_ps", "flow", "shape_with_layout"}
)
_PER_CALL = frozenset({"run_id", "id", "group_id", "iter_num", "element_id", "scope_range_id"})
_PACKED = re.compile(r"(\w+):(\S+)")
_TRIPLE = re.compile(r"\d{1,18},\d{1,18},\d{1,18}")
_SOURCE = re.compile(r"(.+?):(\d{1,9})(?::\d+)?")


class Sites:
    """Makes the slices of one XSpace, sharing a site among all that are alike."""

    def __init__(self, space: Space) -> None:
        self._protos = {
            id_of(number): proto for plane in space.planes for number, proto in plane.programs()
        }
        self._programs: dict[int | None, dict[str, dict[str, Value]]] = {}
        self._sites: dict[object, Site] = {}
        self.plain = cache(_plain_site)
        self._last_flow = 0
        self._allowance = space.allowance

    def slice(self, event: Event, kind: Kind, lane: Lane, extra: Attributes = ()) -> Slice:
        shared, own = [], []
        for key, value in event.stats.items():
            if key in _PER_CALL:
                own.append((names.ARGS_PREFIX + key, value))
            elif key[0] != "_" and key not in _REDUNDANT:
                shared.append((key, value))
        identity = (event.type, kind, lane, extra, *shared)
        site = self._sites.get(identity)
        if site is None:
            name, attributes = self._describe(event, kind, event.type.stats | dict(shared))
            site = Site(name, kind, lane, tuple((attributes | dict(extra)).items()))
            self._sites[identity] = site
        return Slice(site, event.start_ns, event.end_ns, detail=Detail(tuple(own)) if own else None)

    def link(self, cause: Slice, effect: Slice) -> None:
        if not cause.flow:
            cause.flow = self._last_flow = self._last_flow + 1
        effect.cause = cause.flow

    def _describe(self, event: Event, kind: Kind, stats: Stats) -> tuple[str, dict[str, Value]]:
        name, from_text = hlo.describe_instruction(event.type.name)
        attributes = attributes_of(stats)
        if kind != "launch":
            attributes |= self._instruction(stats) | from_text
        if event.type.display_name and not from_text and kind == "op":
            # TensorFlow's ops are `scope/name:Type`.
            attributes.setdefault(names.HLO_SCOPE, name)
            name = event.type.display_name
        if kind in ("op", "kernel"):
            opcode = str(stats.get("hlo_category") or stats.get("hlo_op") or name)
            if collective := hlo.collective_of(opcode):
                attributes.setdefault(names.COLLECTIVE_NAME, collective)
        name, volatile = split_volatile(name)
        return name, attributes | dict(volatile)

    def _instruction(self, stats: Stats) -> dict[str, Value]:
        program = id_of(stats.get("program_id"))
        if program not in self._protos:
            return {}
        if program not in self._programs:
            self._programs[program] = hlo.describe_module(self._protos[program], self._allowance)
        return self._programs[program].get(str(stats.get("hlo_op")), {})


def _plain_site(name: str, kind: Kind, lane: Lane, attributes: Attributes = ()) -> Site:
    name, volatile = split_volatile(name)
    return Site(name, kind, lane, tuple(dict(volatile + attributes).items()))


def attributes_of(stats: Stats) -> dict[str, Value]:
    attributes: dict[str, Value] = {}
    for key, value in stats.items():
        if key[0] == "_" or key in _REDUNDANT or value == "":
            continue
        if key in ("kernel_details", "memcpy_details", "memset_details"):
            attributes |= _unpacked(str(value))
        elif key in ("shape", "tensor_shapes") and (shapes := hlo.parse_shapes(str(value))):
            attributes |= hlo.input_attributes(shapes)
        elif key == "source" and (source := _SOURCE.fullmatch(str(value))):
            attributes |= {names.CODE_FILE: source[1], names.CODE_LINE: int(source[2])}
        else:
            attributes[_RENAMED.get(key) or names.ARGS_PREFIX + key] = value
    return attributes


def _unpacked(details: str) -> dict[str, Value]:
    attributes: dict[str, Value] = {}
    for key, text in _PACKED.findall(details):
        if key in ("grid", "block") and _TRIPLE.fullmatch(text):
            name = names.KERNEL_GRID if key == "grid" else names.KERNEL_BLOCK
            attributes[name] = tuple(int(size) for size in text.split(","))
        else:
            name = names.BYTES if key in ("size", "num_bytes") else names.ARGS_PREFIX + key
            attributes[name] = int(text) if text.isdecimal() and len(text) < 19 else text
    return attributes
