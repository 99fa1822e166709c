"""Trace Event times: microseconds as written, to exact nanoseconds."""

from collections.abc import Iterable
from decimal import Context, Decimal
from itertools import chain
from operator import attrgetter

from otelprof._model import Mark, Slice

HOUR_NS = 3600 * 10**9
# No profile lasts this long, and no duration in one does.
YEAR_NS = 365 * 24 * HOUR_NS
LAST_NS = 2**63 - 1 - YEAR_NS
# Kineto counts from the latest multiple of this, a quarter of a year.
KINETO_BASE_NS = 7_889_238 * 10**9

_EXACT = Context(prec=40)
_start = attrgetter("start_ns")
_time = attrgetter("time_ns")


def nanoseconds(written: bytes) -> int | None:
    """A float64 would round today's date to a quarter of a microsecond, so none is used."""
    try:
        if written.isdigit():
            return int(written) * 1000
        micro = Decimal(written.strip(b'"').decode())
        return round(_EXACT.multiply(micro, 1000)) if micro.adjusted() < 20 else None
    except (ValueError, ArithmeticError):
        return None


def times_of(slices: list[Slice], marks: list[Mark]) -> Iterable[int]:
    return chain(map(_start, slices), map(_time, marks))


def drop_strays(slices: list[Slice], marks: list[Mark]) -> int:
    """Remove, and count, the events whose time cannot be true beside that of the others."""
    first = min(times_of(slices, marks), default=0)
    last = max(times_of(slices, marks), default=0)
    if last - first < HOUR_NS and first > -LAST_NS and last < LAST_NS:
        return 0
    times = sorted(time for time in times_of(slices, marks) if time and abs(time) < LAST_NS)
    middle = times[len(times) // 2] if times else 0
    low, high = max(middle - YEAR_NS, -LAST_NS), min(middle + YEAR_NS, LAST_NS)
    # Zero is what a profiler writes when it has no time, unless the recording starts there.
    if next((time for time in times if time > max(low, 0)), 0) > HOUR_NS and middle > 0:
        low = max(low, 1)
    before = len(slices) + len(marks)
    slices[:] = [item for item in slices if low <= item.start_ns <= high]
    marks[:] = [mark for mark in marks if low <= mark.time_ns <= high]
    return before - len(slices) - len(marks)
