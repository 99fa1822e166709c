"""XPlane: the XSpace protobuf that JAX's and TensorFlow's profilers write."""

import re
from pathlib import Path

from otelprof._core import attributes as names
from otelprof._core.errors import InputError
from otelprof._core.model import Origin, Timeline
from otelprof._read.anchor import EARLIEST_WALL_NS, anchor, last_ns
from otelprof._read.source import read_whole
from otelprof._read.xplane.cpu import link_cpu_runs
from otelprof._read.xplane.device import is_device, read_device
from otelprof._read.xplane.host import Host
from otelprof._read.xplane.links import link_work
from otelprof._read.xplane.sites import Sites
from otelprof._read.xplane.space import Space

# No protobuf is larger.
MAX_BYTES = 1 << 31

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# The first plane: its length, perhaps an id, then its name.
_START = re.compile(rb"\x0a%s(?:\x08%s)?\x12[\x01-\x7f][/A-Z][ -~]{2}" % (_VARINT, _VARINT))


def looks_like(head: bytes) -> bool:
    return _START.match(head) is not None


def read_xplane(path: Path) -> list[Timeline]:
    data, problems, allowance = read_whole(path, MAX_BYTES)
    if not looks_like(data):
        raise InputError(f"{path}: not an XPlane profile")
    space = Space(data, allowance)
    del data
    timeline = _timeline_of(space)
    timeline.problems += problems
    end_ns = last_ns(timeline)
    if end_ns is None:
        cause = (
            "is damaged or cut short, and no event is sound" if space.damaged else "has no events"
        )
        raise InputError(f"{path}: the XPlane profile {cause}")
    if space.damaged:
        timeline.problems.append("it is damaged or cut short, so only its sound parts were read")
    elif space.dropped:
        timeline.problems.append(
            f"{space.dropped:,} of its events had an impossible time or no name, and were dropped"
        )
    if end_ns < EARLIEST_WALL_NS:
        anchor([timeline], path)
    return [timeline]


def _timeline_of(space: Space) -> Timeline:
    epoch_ns, pid = space.stat("profile_start_time"), space.stat("process_id")
    if not isinstance(epoch_ns, int) or epoch_ns < EARLIEST_WALL_NS:
        epoch_ns = 0
    timeline = Timeline(
        origin=Origin(
            host=space.hosts[0] if space.hosts else None,
            pid=int(pid) if re.fullmatch(r"[0-9]{1,18}", str(pid)) and pid else None,
        ),
        attributes=tuple(
            (names.ARGS_PREFIX + key, value)
            for key in ("jax_version", "jaxlib_version")
            if (value := space.stat(key))
        ),
        problems=[f"its profiler reported: {text[:200]!r}" for text in space.complaints[:5]],
    )
    sites = Sites(space)
    host = Host(sites, timeline)
    device_work = []
    for plane in space.planes:
        if is_device(plane):
            device_work += read_device(plane, epoch_ns, sites)
        else:
            for line in plane.lines(epoch_ns):
                host.read(line)
    host.finish_steps()
    link_work(host, device_work, sites)
    timeline.slices += link_cpu_runs(host, sites)
    timeline.slices += [item for _, item in device_work]
    timeline.dropped = space.dropped
    return timeline
