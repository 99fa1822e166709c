"""What the devices did in a step. With several, a time counts if any of them was at work."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from otelprof._attributes import COLLECTIVE_NAME
from otelprof._model import Slice

Interval = tuple[int, int]


class DeviceTotals(Struct, frozen=True, kw_only=True):
    kernel_count: int = 0
    # A sum. All the other times are unions.
    kernel_ns: int = 0
    busy_ns: int = 0
    idle_ns: int = 0
    compute_ns: int = 0
    communication_ns: int = 0
    # Communication with no compute beside it.
    exposed_ns: int = 0


def is_collective(work: Slice) -> bool:
    own = work.detail.attributes if work.detail else ()
    return any(key == COLLECTIVE_NAME for key, _ in work.site.attributes + own)


def device_totals(
    work: Iterable[Slice], window: Interval, not_idle: Sequence[Interval] = ()
) -> DeviceTotals:
    """Add up kernels, copies and device ops. Idle is the rest of `window`, less `not_idle`."""
    compute: list[Interval] = []
    communication: list[Interval] = []
    copies: list[Interval] = []
    kernel_count = kernel_ns = 0
    by_site = {}
    for item in work:
        site = item.site
        if site.kind == "kernel":
            kernel_count += 1
            kernel_ns += item.end_ns - item.start_ns
        if site.kind in ("memcpy", "memset"):
            into = copies
        elif item.detail:
            into = communication if is_collective(item) else compute
        else:
            if site not in by_site:
                by_site[site] = communication if is_collective(item) else compute
            into = by_site[site]
        into.append((item.start_ns, item.end_ns))

    compute_ns = union_ns(compute)
    working = compute + communication
    working_ns = union_ns(working) if communication else compute_ns
    busy_ns = union_ns(working + copies) if copies else working_ns
    first, last = window
    excused = [(max(a, first), min(b, last)) for a, b in not_idle if a < last and b > first]
    return DeviceTotals(
        kernel_count=kernel_count,
        kernel_ns=kernel_ns,
        busy_ns=busy_ns,
        idle_ns=last - first - (union_ns(working + copies + excused) if excused else busy_ns),
        compute_ns=compute_ns,
        communication_ns=union_ns(communication),
        exposed_ns=working_ns - compute_ns,
    )


def union_ns(intervals: Iterable[Interval]) -> int:
    """The time that at least one of the intervals covers."""
    ordered = sorted(intervals)
    total = 0
    reached = ordered[0][0] if ordered else 0
    for start, end in ordered:
        if end > reached:
            total += end - (start if start > reached else reached)
            reached = end
    return total
