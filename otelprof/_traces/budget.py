"""Fit a rank's step into its bytes, by folding the least significant spans into their parents."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from otelprof._core import attributes as names
from otelprof._core.model import Attributes, Detail, Mark, Site, Slice
from otelprof._core.totals import is_collective
from otelprof._traces.nesting import NO_PARENT
from otelprof._traces.span_bytes import ID_AND_TIME_BYTES, Shared, SpanEncoder
from otelprof._traces.steps import StepWork

# The most that the two `otelprof.folded.*` attributes add to a span.
FOLDED_BYTES = 80
# A span's tag and the longest length it can have.
_FRAME_BYTES = 4

# Significance is a tier, then a duration. The lowest folds first.
_TIER = 1 << 56
_FRAME, _MEMORY_EVENT, _WORK, _EVENT, _LANDMARK, _FAULT = (tier * _TIER for tier in range(6))
_TIERS = {"python": _FRAME, "range": _LANDMARK, "stall": _FAULT, "pause": _FAULT}
# A launch call says little that its op and kernel do not, unless it blocks for long.
_LAUNCH_DISCOUNT = 16


class Selection(Struct):
    """What is sent of a step. Indexes are those of its `StepWork`."""

    indexes: Sequence[int]
    # For each of them, its nearest ancestor that is sent, and the slice with its events attached.
    parents: Sequence[int]
    slices: Sequence[Slice]
    # What the `rank` span takes on.
    marks: tuple[Mark, ...] = ()
    folded: Attributes = ()
    dropped_events: int = 0


def select_all(part: StepWork) -> Selection:
    marks: defaultdict[int, list[Mark]] = defaultdict(list)
    for index, mark in part.marks:
        marks[index].append(mark)
    on_rank = tuple(marks.pop(NO_PARENT, ()))
    slices = part.slices.copy() if marks else part.slices
    for index, added in marks.items():
        detail = slices[index].detail
        slices[index] = _amended(slices[index], (), (*(detail.marks if detail else ()), *added))
    return Selection(range(len(slices)), part.parents, slices, on_rank)


def select_within(part: StepWork, room: int, encoder: SpanEncoder, shared: Shared) -> Selection:
    """The most significant spans and events that fit in `room` bytes."""
    sizes, events = _measure(part, encoder, shared)
    if sum(sizes) <= room:
        return select_all(part)
    scores = _significance(part, events)
    kept = _choose(part.parents, sizes, scores, room)
    return _fold(part, events, kept)


def _measure(
    part: StepWork, encoder: SpanEncoder, shared: Shared
) -> tuple[Sequence[int], list[tuple[int, Mark]]]:
    """The bytes of each slice and then of each event, and those events with their slices."""
    fixed = _FRAME_BYTES + ID_AND_TIME_BYTES
    by_site: dict[Site, int] = {}
    sizes = array("i")
    events = []
    for work in part.slices:
        site, detail = work.site, work.detail
        if detail is None:
            size = by_site.get(site)
            if size is None:
                size = by_site[site] = fixed + len(encoder.span(site, None, shared))
        else:
            if detail.marks:
                events += [(len(sizes), mark) for mark in detail.marks]
                detail = Detail(detail.attributes, (), detail.error)
            size = fixed + len(encoder.span(site, detail, shared))
        sizes.append(size)
    events += part.marks
    sizes.extend(len(encoder.event(mark)) for _, mark in events)
    return sizes, events


def _significance(part: StepWork, events: list[tuple[int, Mark]]) -> Sequence[int]:
    slices, parents = part.slices, part.parents
    tiers: dict[Site, int] = {}
    scores = array("q", bytes(8 * len(slices)))
    # The best score below each slice: an op is worth as much as the longest kernel it launched.
    best_below = array("q", bytes(8 * (len(slices) + 1)))
    for index in range(len(slices) - 1, -1, -1):
        work = slices[index]
        site = work.site
        tier = tiers.get(site)
        if tier is None:
            tier = tiers[site] = _tier(Slice(site, 0, 0))
        if work.detail is not None:
            tier = _tier(work)
        duration = work.end_ns - work.start_ns
        if duration >= _TIER:
            duration = _TIER - 1
        below = best_below[index]
        if site.kind == "launch":
            score = tier + duration // _LAUNCH_DISCOUNT
        else:
            score = tier + duration
            if tier == _WORK and below > score:
                score = below if below < _EVENT else _EVENT - 1
        scores[index] = score
        if score > below:
            below = score
        if below > best_below[parents[index]]:
            best_below[parents[index]] = below
    scores.extend(_event_tier(mark) for _, mark in events)
    return scores


def _tier(work: Slice) -> int:
    if work.detail is not None and work.detail.error is not None:
        return _FAULT
    if work.site.kind not in ("stall", "pause") and is_collective(work):
        return _LANDMARK
    return _TIERS.get(work.site.kind, _WORK)


def _event_tier(mark: Mark) -> int:
    if any(key == names.MEMORY_BYTES for key, _ in mark.attributes):
        return _MEMORY_EVENT
    # Just under a failed span, so that it is never sent without the span that it is about.
    return _FAULT - 1 if mark.name == "exception" else _EVENT


def _choose(
    parents: Sequence[int], sizes: Sequence[int], scores: Sequence[int], room: int
) -> bytearray:
    """Take items from the most significant down, until one does not fit."""
    count = len(parents)
    # A span that is sent needs FOLDED_BYTES for as long as one of its children is not.
    folded_children = array("i", bytes(4 * (count + 1)))
    for parent in parents:
        folded_children[parent] += 1
    kept = bytearray(len(sizes))
    left = room
    for index in _best_first(scores, sizes, room):
        cost = sizes[index]
        parent = parents[index] if index < count else NO_PARENT
        if index < count and folded_children[index]:
            cost += FOLDED_BYTES
        if parent != NO_PARENT and kept[parent] and folded_children[parent] == 1:
            cost -= FOLDED_BYTES
        if cost > left:
            if cost > room:
                continue  # it could never fit, which is no reason to lose the rest
            break
        left -= cost
        kept[index] = True
        folded_children[parent] -= 1
    return kept


def _best_first(scores: Sequence[int], sizes: Sequence[int], room: int) -> list[int]:
    """Enough of the best items to fill `room`. Of equals the earlier is first, as parents are."""
    candidates: Sequence[int] = range(len(scores))
    # Sorting millions of indexes costs much memory, so a sample first sets a floor.
    stride = len(scores) // 20_000
    if stride > 1:
        total = 0
        for index in sorted(candidates[::stride], key=scores.__getitem__, reverse=True):
            total += stride * min(sizes[index], 512)
            if total > 2 * room + 16_384 * stride:
                floor = scores[index]
                above = [at for at, score in enumerate(scores) if score >= floor]
                if sum(sizes[at] for at in above if sizes[at] <= room) > room:
                    candidates = above
                break
    return sorted(candidates, key=scores.__getitem__, reverse=True)


def _fold(part: StepWork, events: list[tuple[int, Mark]], kept: bytearray) -> Selection:
    slices, parents = part.slices, part.parents
    # For each slice, the one that stands for it. The extra last entry answers for NO_PARENT.
    standing = array("i", [NO_PARENT]) * (len(slices) + 1)
    counts: defaultdict[int, int] = defaultdict(int)
    durations: defaultdict[int, int] = defaultdict(int)
    indexes = []
    for index, (work, parent) in enumerate(zip(slices, parents, strict=True)):
        absorber = standing[parent]
        duration = work.end_ns - work.start_ns
        if absorber != parent and slices[parent].site.lane is work.site.lane:
            # Folded time is self time, so that nested spans do not count it twice.
            durations[absorber] -= duration
        if kept[index]:
            standing[index] = index
            indexes.append(index)
        else:
            standing[index] = absorber
            counts[absorber] += 1
            durations[absorber] += duration

    def folded(index: int) -> Attributes:
        if index not in counts:
            return ()
        duration = min(max(durations[index], 0), (1 << 63) - 1)
        return ((names.FOLDED_COUNT, counts[index]), (names.FOLDED_DURATION, duration))

    marks: defaultdict[int, list[Mark]] = defaultdict(list)
    for (index, mark), is_kept in zip(events, kept[len(slices) :], strict=True):
        if is_kept:
            marks[standing[index]].append(mark)
    return Selection(
        indexes,
        [standing[parents[index]] for index in indexes],
        [_amended(slices[index], folded(index), tuple(marks.get(index, ()))) for index in indexes],
        tuple(marks.get(NO_PARENT, ())),
        folded(NO_PARENT),
        kept.count(0, len(slices)),
    )


def _amended(work: Slice, added: Attributes, marks: tuple[Mark, ...]) -> Slice:
    """`work` with more attributes, and with these marks in place of its own."""
    old = work.detail or _PLAIN
    if not (added or marks or old.marks):
        return work
    detail = Detail(old.attributes + added, marks, old.error)
    return Slice(work.site, work.start_ns, work.end_ns, detail=detail)


_PLAIN = Detail()
