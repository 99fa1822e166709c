"""When work outside any step ships, and how much of it.

No schedule thins such work out, and in a job with no steps it is all there is. So it ships whole
up to a burst, and then at a steady rate. Past that, ranges are folded and events are counted.
"""

from otelprof._ship.journal.ranges import fold_all_but
from otelprof._ship.journal.timelines import ranges_to_ship
from otelprof._spool.pending import JournalState, Period, RecordedRange

_SECOND = 1_000_000_000
# The work gathers for this long, or until it has this many ranges and events.
EVERY_NS, BATCH = 30 * _SECOND, 10_000
BURST, PER_SECOND = 20_000, 20
# Failed ranges may go this far beyond the burst.
_EXTRA_FAILURES = 5000
# Even with the burst used up, a trace shows its longest ranges and carries the count.
_LEAST_KEPT = 100


def take_due(state: JournalState, now_ns: int, hurry: bool) -> Period | None:
    """The gathered work, cut down to the rate, if it is time for it to ship."""
    period = state.outside
    if not (period.ranges or period.events):
        return None
    period.closed_ns = period.closed_ns or now_ns
    regained = max(now_ns - state.outside_used_at_ns, 0) * PER_SECOND / _SECOND
    used = max(state.outside_used - regained, 0)
    room, size = int(BURST - used), _size(period)
    due = hurry or now_ns - period.closed_ns >= EVERY_NS
    if not (due or BATCH <= size <= room):
        # What will not fit waits its full time, so that the best of all that time is kept.
        if size >= BURST + BATCH:
            _cut_down(period, BURST)
        return None
    failures = sum(map(_is_trouble, period.ranges))
    extra = min(failures, room + _EXTRA_FAILURES)
    _cut_down(period, max(min(max(room, _LEAST_KEPT) + extra, BURST), _LEAST_KEPT))
    # Phases that make no span use up nothing.
    used += max(len(ranges_to_ship(period)), len(period.events))
    state.outside_used, state.outside_used_at_ns = min(used, BURST + _EXTRA_FAILURES), now_ns
    state.outside = Period(clock_offset_ns=period.clock_offset_ns)
    period.serial = state.next_serial()
    return period


def _size(period: Period) -> int:
    return max(len(period.ranges), len(period.events))


def _cut_down(period: Period, keep: int) -> None:
    if len(period.ranges) > keep:
        period.ranges = ranges_to_ship(period)
        fold_all_but(period, keep, lambda item: (_is_trouble(item), item.end_ns - item.start_ns))
    period.events_dropped += max(len(period.events) - keep, 0)
    del period.events[keep:]


def _is_trouble(item: RecordedRange) -> bool:
    return item.failure is not None or item.unfinished
