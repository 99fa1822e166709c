"""What got slower since another run."""

from collections.abc import Sequence
from statistics import fmean, median

from msgspec import Struct

from otelprof._core.step_record import StepRecord
from otelprof._core.totals import merge_costs
from otelprof._verdict.causes import cause_of, place_in_words
from otelprof._verdict.compare import WAIT, time_in, without_worst
from otelprof._verdict.evidence import grouped
from otelprof._verdict.finding import Finding, duration
from otelprof._verdict.run import Run
from otelprof._verdict.verdict import Verdict


class Change(Struct):
    """Time in one rank's step, before and after."""

    name: str
    before_ns: int
    after_ns: int
    kind: str = "phase"
    shapes: str = ""

    @property
    def growth_ns(self) -> int:
        return self.after_ns - self.before_ns


class Comparison(Struct):
    baseline: str
    before_ns: int
    after_ns: int
    # 0.25 means that a step takes a quarter longer.
    slowdown: float
    phases: list[Change]
    # Those that got slower, by how much.
    operators: list[Change]
    note: str | None = None


def compare_runs(
    old: Run, old_verdict: Verdict, new: Run, new_verdict: Verdict, *, by_shape: bool
) -> Comparison | None:
    """None if that would set a step against part of one, or against a whole profile."""
    before, after = _whole_steps(old_verdict), _whole_steps(new_verdict)
    if not (before and after) or len({step.number is None for step in before + after}) > 1:
        return None
    note = "One run's steps were profiled and the other's were not, which skews the comparison."
    for profiled in (False, True):
        sides = [[s for s in steps if s.profiled == profiled] for steps in (before, after)]
        if all(sides):
            (before, after), note = sides, ""
            break
    before_ns, after_ns = _pace(before), _pace(after)
    parts = dict.fromkeys(part for step in [*after, *before] for part in step.phases_ns)
    phases = [Change(part, _mean(before, part), _mean(after, part)) for part in parts]
    least_ns = max(before_ns, after_ns) / 500
    return Comparison(
        old.name,
        before_ns,
        after_ns,
        round(after_ns / max(1, before_ns) - 1, 4),
        _by_growth([c for c in phases if max(c.before_ns, c.after_ns) >= least_ns]),
        _by_growth([c for c in _operators(old, new, by_shape) if c.growth_ns >= least_ns]),
        note or None,
    )


def _whole_steps(verdict: Verdict) -> list[StepRecord]:
    excluded = verdict.evidence.excluded
    steps = [step for step in verdict.typical if excluded.get(step.key) != "cut short"]
    if any(step.number is not None for step in verdict.typical):
        return [step for step in steps if step.number is not None]
    return [step for step in steps if not (step.error or step.reason)]


def _pace(steps: Sequence[StepRecord]) -> int:
    """The mean step, which counts pauses that recur, less the one worst step."""
    by_step = grouped(steps, lambda step: step.key).values()
    lengths = [median(step.total_ns for step in ranks) for ranks in by_step]
    return round(fmean(without_worst(lengths) if len(lengths) > 2 else lengths))


def _mean(steps: Sequence[StepRecord], part: str) -> int:
    return round(fmean(time_in(step, part) for step in steps))


def _by_growth(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -change.growth_ns)


def _operators(old: Run, new: Run, by_shape: bool) -> list[Change]:
    def per_step(run: Run) -> dict[tuple[str, str, str], int]:
        steps = max(1, sum(step.profiled for step in run.steps))
        costs = merge_costs({}, run.costs, by_shape=by_shape)
        return {key: cost.self_ns // steps for key, cost in costs.items()}

    before, after = per_step(old), per_step(new)
    if not before:
        return []
    return [Change(key[1], before.get(key, 0), ns, key[0], key[2]) for key, ns in after.items()]


def find_regression(comparison: Comparison, run: Run, tolerance: float) -> list[Finding]:
    if comparison.slowdown <= tolerance:
        return []
    lost_ns = comparison.after_ns - comparison.before_ns
    grown = [change for change in comparison.phases if change.growth_ns > 0]
    # One slow rank makes all the others wait, so a longer wait is blamed only when alone.
    ranks = len(run.ranks())
    working = [c for c in grown if c.name != WAIT and c.growth_ns * ranks >= lost_ns / 2]
    part = next((change.name for change in working or grown), None)
    return [
        Finding(
            kind="regression",
            phase=part,
            cause=cause_of(part) if part else None,
            summary=f"A step takes {comparison.slowdown:.1%} longer than in {comparison.baseline}: "
            f"{duration(comparison.after_ns)}, against {duration(comparison.before_ns)}.",
            evidence=[
                f"Time {place_in_words(change.name)} went from {duration(change.before_ns)} to "
                f"{duration(change.after_ns)}."
                for change in grown[:3]
                if change.growth_ns >= lost_ns / 10
            ],
            lost_ns=lost_ns * len({step.key for step in run.steps}),
            lost_share=round(lost_ns / comparison.after_ns, 4),
            run=run.name,
        )
    ]
