"""Giving a wall-clock time to a profile that has none."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from otelprof._core.model import Mark, Timeline

# The year 2001. An earlier time counts from boot or from the start of the recording.
EARLIEST_WALL_NS = 10**18


def anchor(timelines: Sequence[Timeline], path: Path) -> None:
    """Move a file's timelines, all alike, so that they end when it was last modified."""
    ends = [end for timeline in timelines if (end := last_ns(timeline)) is not None]
    if not ends:
        return
    # Some archives and package stores set every file's time to 1970.
    shift_ns = max(path.stat().st_mtime_ns, EARLIEST_WALL_NS) - max(ends)
    for timeline in timelines:
        shift(timeline, shift_ns)
    timelines[0].problems.append(
        "it has no wall-clock time, so its last event is placed at the file's modification time"
    )


def last_ns(timeline: Timeline) -> int | None:
    return extent[1] if (extent := timeline.extent()) else None


def shift(timeline: Timeline, shift_ns: int) -> None:
    """Move everything in a timeline, in place."""

    def moved(marks: tuple[Mark, ...]) -> tuple[Mark, ...]:
        return tuple(replace(mark, time_ns=mark.time_ns + shift_ns) for mark in marks)

    for group in (timeline.slices, timeline.steps):
        for item in group:
            item.start_ns += shift_ns
            item.end_ns += shift_ns
            if item.detail is not None and item.detail.marks:
                item.detail = replace(item.detail, marks=moved(item.detail.marks))
    for mark in timeline.marks:
        mark.time_ns += shift_ns
