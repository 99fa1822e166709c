"""Where the step goes."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median

from msgspec import Struct

from otelprof._core import attributes as names
from otelprof._core.step_record import BETWEEN, OPERATORS, OTHER, StepRecord
from otelprof._verdict.evidence import grouped

_FIXED = (*names.PHASES, OPERATORS, BETWEEN, OTHER)
_MOST_RANGES = 6


class Share(Struct):
    """One part's time in a step: the mean over ranks, and the ranks at the extremes."""

    phase: str
    mean_ns: int
    share: float
    least_ns: int
    least_rank: int
    most_ns: int
    most_rank: int


class RankTimes(Struct):
    """One rank's means."""

    rank: int
    role: str | None
    host: str | None
    steps: int
    step_ns: int
    phases_ns: dict[str, int]
    device: dict[str, int]


class Breakdown(Struct):
    median_step_ns: int
    phases: list[Share]
    ranks: list[RankTimes]


def main_parts(steps: Sequence[StepRecord]) -> list[str]:
    """The phases that occur and the largest of the users' other ranges, in the order shown."""
    totals: Counter[str] = Counter()
    for step in steps:
        totals.update(step.phases_ns)
    least = sum(totals.values()) / 200
    ranges = [part for part, ns in totals.most_common() if part not in _FIXED and ns > least]
    ordered = [*names.PHASES, *ranges[:_MOST_RANGES], OPERATORS, BETWEEN]
    return [part for part in ordered if totals[part]] + [OTHER]


def times_by(step: StepRecord, parts: Sequence[str]) -> list[int]:
    """A step's time in each of `main_parts`, with all the rest in the last."""
    times = [step.phases_ns.get(part, 0) for part in parts[:-1]]
    return [*times, step.total_ns - sum(times)]


def break_down(
    steps: Sequence[StepRecord], roles: dict[int, str], hosts: dict[int, str]
) -> Breakdown:
    if not steps:
        return Breakdown(0, [], [])
    parts = main_parts(steps)
    ranks = []
    for rank, history in sorted(grouped(steps, lambda step: step.rank).items()):
        columns = zip(*(times_by(step, parts) for step in history), strict=True)
        on_device = [step.device for step in history if step.device]
        totals = dict.fromkeys(name for device in on_device for name in device)
        ranks.append(
            RankTimes(
                rank,
                roles.get(rank),
                hosts.get(rank),
                len(history),
                round(fmean(step.duration_ns for step in history)),
                {part: round(fmean(ns)) for part, ns in zip(parts, columns, strict=True)},
                {name: round(fmean(d.get(name, 0) for d in on_device)) for name in totals},
            )
        )
    whole_ns = max(1.0, fmean(sum(times.phases_ns.values()) for times in ranks))
    shares = []
    for part in parts:
        by_time = sorted((times.phases_ns[part], times.rank) for times in ranks)
        mean_ns = fmean(ns for ns, _ in by_time)
        share = round(mean_ns / whole_ns, 4)
        shares.append(Share(part, round(mean_ns), share, *by_time[0], *by_time[-1]))
    return Breakdown(round(median(step.duration_ns for step in steps)), shares, ranks)
