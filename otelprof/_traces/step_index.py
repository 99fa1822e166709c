"""Finds the step that was running at a given time."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from otelprof._core.model import Slice, Step
from otelprof._core.totals import is_collective
from otelprof._traces.nesting import ROUNDING_NS

OUTSIDE = -1
_FOREVER = 1 << 200


class StepIndex:
    """Time, cut into periods of one step each. Of steps that overlap, the later wins."""

    def __init__(self, steps: Sequence[Step], chosen: Iterable[int]) -> None:
        """`steps` are in order of their starts, and `chosen` indexes those that count."""
        self._steps = steps
        self._starts = [-_FOREVER]
        self._owners = [OUTSIDE]
        self.overlaps = False
        self._next: dict[int, Step] = {}
        running: list[int] = []
        previous = OUTSIDE
        for index in chosen:
            self._close(running, steps[index].start_ns)
            self.overlaps |= bool(running)
            running.append(index)
            self._starts.append(steps[index].start_ns)
            self._owners.append(index)
            self._next[previous] = steps[index]
            previous = index
        self._close(running, _FOREVER)
        self._starts.append(_FOREVER)

    def _close(self, running: list[int], until_ns: int) -> None:
        while running and (end := self._steps[running[-1]].end_ns) <= until_ns:
            running.pop()
            self._starts.append(max(end, self._starts[-1]))
            self._owners.append(running[-1] if running else OUTSIDE)

    def period(self, time_ns: int) -> tuple[int, int]:
        """The index of the step at this time, and when that period ends."""
        at = bisect_right(self._starts, time_ns)
        return self._owners[at - 1], self._starts[at]

    def encloses_a_step(self, work: Slice, index: int) -> bool:
        """Whether `work`, which starts in step `index`, is a frame round steps, like an epoch."""
        # An op or collective that outlasts a short step is still the work of its own.
        if work.site.kind not in ("range", "python", "other") or is_collective(work):
            return False
        step, following = self._steps[index], self._next.get(index)
        if work.start_ns == step.start_ns and work.end_ns > step.end_ns + ROUNDING_NS:
            return True
        return (
            following is not None
            and work.start_ns <= following.start_ns
            and work.end_ns >= following.end_ns
            and work.end_ns > step.end_ns + ROUNDING_NS
        )
