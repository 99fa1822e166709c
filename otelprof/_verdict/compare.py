"""Comparing the ranks of one step, by durations alone.

In synchronous training every rank's step takes as long as the slowest's, so a step's length says
nothing. What differs is a rank's own time: the step, less what it spent waiting for the others.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import median, median_low

from msgspec import Struct

from otelprof._core.step_record import OTHER, StepRecord
from otelprof._verdict.causes import COMPUTE_PARTS, cause_of

WAIT = "collective"
_MANY = 8
_LOCKSTEP = 0.07
_LARGER_INPUTS = 1.1
# A rank never waits for another in these.
_NEVER_WAITS = ("data", "gc", "compile", "checkpoint")


class Standing(Struct):
    """One rank in one step, beside its peers."""

    step: StepRecord
    # All ranks of the comparison, this one included.
    ranks: Sequence[StepRecord]
    # How much more own time it took than they usually did.
    excess_ns: float

    def peers(self) -> list[StepRecord]:
        return [other for other in self.ranks if other is not self.step]

    def usual_ns(self, *parts: str) -> float:
        return _usual([time_in(peer, *parts) for peer in self.peers()])


def time_in(step: StepRecord, *parts: str) -> int:
    return sum(step.phases_ns.get(part, 0) for part in parts)


def _usual(values: Sequence[float]) -> float:
    # Of two hosts one may be slow, and then the true median lies between them.
    return median_low(values) if len(values) >= _MANY - 1 else median(values)


def excesses(values: Sequence[float]) -> list[float]:
    """Each value, less the usual one among the others."""
    if len(values) >= _MANY:
        usual = _usual(values)
        return [value - usual for value in values]
    return [value - _usual([*values[:at], *values[at + 1 :]]) for at, value in enumerate(values)]


def standings(ranks: Sequence[StepRecord], waits: Sequence[str]) -> list[Standing]:
    own = [step.total_ns - time_in(step, *waits) for step in ranks]
    return [Standing(step, ranks, more) for step, more in zip(ranks, excesses(own), strict=True)]


def waiting_parts(sets: Sequence[Sequence[StepRecord]]) -> tuple[str, ...]:
    """Where ranks wait for each other: in collectives, and in one more part if that hides some.

    DDP waits inside `backward`, so a job with only its own ranges shows no collective. Ranks in
    lockstep must make up elsewhere for time lost, and the part where they do is the wait.
    """
    spare: dict[str, Counter[int]] = {}
    drift: dict[int, float] = {}
    for ranks in sets:
        totals = excesses([step.total_ns for step in ranks])
        for step, more in zip(ranks, totals, strict=True):
            drift[step.rank] = drift.get(step.rank, 0) + more
        for part in dict.fromkeys(part for step in ranks for part in step.phases_ns):
            if part not in _NEVER_WAITS:
                saved = spare.setdefault(part, Counter())
                for step, more in zip(
                    ranks, excesses([time_in(s, part) for s in ranks]), strict=True
                ):
                    saved[step.rank] -= int(more)
    most = {part: max(saved.values()) for part, saved in spare.items()}
    largest = max(most.values(), default=0)
    time_ns = sum(ranks[0].total_ns for ranks in sets)
    in_lockstep = max(map(abs, drift.values())) < max(_LOCKSTEP * time_ns, largest / 2)
    likely = [part for part, saved in most.items() if saved >= largest / 2 > 0]
    if WAIT in likely or not likely or not in_lockstep:
        return (WAIT,)
    # With two ranks, one's loss is the other's gain. Ranks meet late in a step, not early.
    late = [part for part in likely if part != OTHER or "forward" in likely] or likely
    return WAIT, next((part for part in ("backward", "jit") if part in likely), late[-1])


class Blame(Struct):
    part: str
    cause: str
    # The rank's inputs over its peers', where that is known.
    input_ratio: float | None


def blame(lates: Sequence[Standing], waits: Sequence[str]) -> Blame:
    """The part in which a rank lost most over these steps, and the likely cause."""
    parts = {part for late in lates for part in late.step.phases_ns} - set(waits) or {OTHER}
    lost = {
        part: sum(time_in(late.step, part) - late.usual_ns(part) for late in lates)
        for part in sorted(parts)
    }
    part = max(lost, key=lost.__getitem__)
    # A slow device or a large batch is spread over several phases, and may be the most in all.
    computing = {name: lost[name] for name in COMPUTE_PARTS if name in lost}
    if computing and sum(computing.values()) > lost[part]:
        part = max(computing, key=computing.__getitem__)
    sizes = sum(late.step.input_size for late in lates)
    usual = sum(_usual([peer.input_size for peer in late.peers()]) for late in lates)
    ratio = sizes / usual if sizes and usual else None
    cause = cause_of(part)
    if cause == "compute" and ratio and ratio >= _LARGER_INPUTS:
        # Attention is quadratic, and twice that allows for noise. More is not the inputs' doing.
        work_ns = sum(late.usual_ns(part) for late in lates)
        if lost[part] <= 2 * (ratio**2 - 1) * work_ns:
            cause = "larger_inputs"
    return Blame(part, cause, ratio)


def without_worst(values: Sequence[float]) -> list[float]:
    """The values with the largest lowered to the next, so that one bad step proves nothing."""
    ordered = sorted(values)
    return ordered[:-1] + ordered[-2:-1] if len(ordered) > 1 else ordered
