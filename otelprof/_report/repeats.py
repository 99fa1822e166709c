"""A saved profile that is sent again, moved in time or grouped otherwise, gets other trace ids.

Its steps are still the same steps, and count once.
"""

from collections.abc import Sequence

from otelprof._read.otlp.lines import ShippedStep
from otelprof._verdict.evidence import grouped


def without_repeated_steps(steps: Sequence[ShippedStep]) -> list[ShippedStep]:
    """One process's steps, in their order. Of a step's copies, the fullest is kept."""
    kept: set[int] = set()
    for copies in grouped(steps, lambda s: (*_number_and_length(s), s.step.start_ns)).values():
        # One trace can hold a step and additions to it, which have the same times.
        fullest = max(copies, key=lambda shipped: len(shipped.slices))
        kept.update(id(shipped) for shipped in copies if shipped.trace_id == fullest.trace_id)
    return _without_moved_copies([shipped for shipped in steps if id(shipped) in kept])


def _without_moved_copies(steps: list[ShippedStep]) -> list[ShippedStep]:
    """Spans need not say how far they were moved. Then a copy shows only in its lengths."""
    moved: set[int] = set()
    for first, *others in grouped(steps, _number_and_length).values():
        # With a coarse clock, two real steps can be alike. Those lie whole microseconds apart.
        moved.update(id(s) for s in others if (s.step.start_ns - first.step.start_ns) % 1000)
    # With a fine clock, only a few are alike by chance.
    if 4 * len(moved) < len(steps):
        return steps
    return [shipped for shipped in steps if id(shipped) not in moved]


def _number_and_length(shipped: ShippedStep) -> tuple[int | None, int]:
    step = shipped.step
    return step.number if shipped.numbered else None, step.end_ns - step.start_ns
