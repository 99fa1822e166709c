"""Making steps of the slices that mark them."""

import re
from collections import Counter
from collections.abc import Iterable

from otelprof._core import attributes as names
from otelprof._core.model import Detail, Lane, Site, Slice, Step, Timeline
from otelprof._read.fields import as_int

_NUMBER_KEYS = (names.ARGS_PREFIX + "step", names.ARGS_PREFIX + "step_num", "step", "step_num")


def take_steps(timeline: Timeline, markers: Iterable[tuple[Slice, int | None]]) -> None:
    """Turn slices into steps, numbered as given, else by an attribute, else by counting.

    Steps cannot overlap, so a marker that is mostly inside an earlier one stays, as a range.
    """
    steps, lap = timeline.steps, 0
    taken = Site("", "step", Lane())
    for item, number in sorted(markers, key=lambda pair: (pair[0].start_ns, -pair[0].end_ns)):
        if steps and item.start_ns + item.end_ns < 2 * steps[-1].end_ns:
            item.site.kind = "range"
            continue
        attributes = item.attributes
        for key in _NUMBER_KEYS:
            if number is None and (number := as_int(attributes.get(key))) is not None:
                del attributes[key]
        if number is None:
            number = len(steps)
        lap += bool(steps and number <= steps[-1].number)
        marks, error = (item.detail.marks, item.detail.error) if item.detail else ((), None)
        detail = Detail(tuple(attributes.items()), marks, error)
        step = Step(number, item.start_ns, item.end_ns, item.site.lane, lap)
        step.detail = detail if detail != Detail() else None
        steps.append(step)
        item.site = taken
    if steps:
        timeline.slices = [item for item in timeline.slices if item.site is not taken]


def apply_step_range(timelines: list[Timeline], name: str) -> None:
    """Where there are no steps, make one of each range called `name`, or `name` and a number."""
    pattern = re.compile(re.escape(name) + r"(?:[ _#:=./-]*(\d{1,18}))?")
    for timeline in timelines:
        if timeline.steps:
            continue
        sites = {item.site for item in timeline.slices}
        named = {site: found for site in sites if (found := pattern.fullmatch(site.name))}
        # A range may have a copy on a device, or share its name with an op or a frame.
        chosen = (
            {site for site in named if site.kind == "range" and site.lane.device == "cpu"}
            or {site for site in named if site.lane.device == "cpu"}
            or set(named)
        )
        chosen = {site for site in chosen if site.name == name} or chosen
        numbers = {site: as_int(named[site][1]) for site in chosen}
        take_steps(timeline, ((s, numbers[s.site]) for s in timeline.slices if s.site in numbers))
    if not any(timeline.steps for timeline in timelines):
        timelines[0].problems.append(f"it has no range called {name!r}{_suggestions(timelines)}")


def _suggestions(timelines: list[Timeline]) -> str:
    time_by_name: Counter[str] = Counter()
    for timeline in timelines:
        for item in timeline.slices:
            if item.site.kind == "range":
                time_by_name[item.site.name] += item.end_ns - item.start_ns
    longest = ", ".join(repr(name[:60]) for name, _ in time_by_name.most_common(5))
    return f"; its longest ranges are {longest}" if longest else ""
