"""Single steps that took much longer than their neighbours."""

from collections.abc import Collection, Sequence
from statistics import median

from msgspec import Struct

from otelprof._core.step_record import OTHER, StepRecord
from otelprof._verdict.causes import ADVICE, cause_in_words, cause_of, place_in_words
from otelprof._verdict.compare import WAIT, blame, standings, time_in, waiting_parts
from otelprof._verdict.evidence import grouped
from otelprof._verdict.finding import Finding, duration, listed, numbers_of, sentence
from otelprof._verdict.run import Run

_NEIGHBOURS = 15
_SLOW_RATIO = 1.5
_LEAST_NS = 5_000_000
# A busy machine delays any step now and then. A finding is at least so many times the usual
# length and so much longer, or keeps coming for a reason that a busy machine does not give.
_BEYOND_NOISE = ((1.5, 1_000_000_000), (3.0, 250_000_000), (10.0, 100_000_000))
_RECURRING_CAUSES = ("gc",)
_RECURRING_TIMES = 3
_RECURRING_SHARE = 0.10
_SPREADS = 6
_SAVING = "checkpoint"


class SlowStep(Struct, kw_only=True):
    # On the rank at fault, or on the slowest if no one is.
    step: StepRecord
    ranks: list[int]
    usual_ns: float
    took_ns: float
    lost_ns: float
    rank: int | None
    part: str
    cause: str
    beyond_noise: bool


def find_slow_steps(run: Run, steps: Sequence[StepRecord]) -> list[SlowStep]:
    slow = []
    # A profiler slows a step down, so profiled steps are a series of their own.
    for series in grouped(steps, lambda step: step.profiled).values():
        by_step = list(grouped(series, lambda step: step.key).values())
        lengths = [median(step.total_ns for step in ranks) for ranks in by_step]
        ordinary = [ranks for ranks in by_step if not any(step.baseline_ns for step in ranks)]
        for at, ranks in enumerate(by_step):
            nearby = slice(max(0, at - _NEIGHBOURS), at + _NEIGHBOURS + 1)
            usual_ns, spread_ns = _usual_length(ranks, lengths[nearby], at - nearby.start)
            took_ns = max(step.total_ns for step in ranks)
            lost_ns = took_ns - usual_ns
            least_ns = max(_LEAST_NS, (_SLOW_RATIO - 1) * usual_ns)
            if not usual_ns or lost_ns < least_ns:
                continue
            # A checkpoint is work of its own, for the rank that saves and those that wait for it.
            lost_ns -= max(time_in(step, _SAVING) for step in ranks)
            if lost_ns < least_ns or any(step.reason == _SAVING for step in ranks):
                continue
            clear = lost_ns > _SPREADS * spread_ns and any(
                lost_ns >= max((ratio - 1) * usual_ns, least) for ratio, least in _BEYOND_NOISE
            )
            calm = [other for other in by_step[nearby] if other is not ranks]
            calm = [other for other in calm if not other[0].baseline_ns] or ordinary[:_NEIGHBOURS]
            step, rank, part, cause = _explain(run, ranks, calm, usual_ns, lost_ns)
            slow.append(
                SlowStep(
                    step=step,
                    ranks=[step.rank for step in ranks],
                    usual_ns=usual_ns,
                    took_ns=took_ns,
                    lost_ns=lost_ns,
                    rank=rank,
                    part=part,
                    cause=cause,
                    beyond_noise=clear,
                )
            )
    return sorted(slow, key=lambda one: one.step.key)


def _usual_length(ranks: list[StepRecord], lengths: list[float], at: int) -> tuple[float, float]:
    """The step's baseline, or zero if it has none, and how far ordinary steps stray above it."""
    before, after = lengths[:at], lengths[at + 1 :]
    if stated := [step.baseline_ns for step in ranks if step.baseline_ns]:
        return median(stated), 0.0
    others = sorted(before + after)
    if len(others) < 2:
        return 0.0, 0.0
    # A lasting change of pace is not a slow step, so it must stand out from both sides.
    usual = max(median(side) for side in (before, after, others) if len(side) > 2 or side is others)
    return usual, max(0.0, others[(len(others) - 1) * 3 // 4] - usual)


def _explain(
    run: Run, ranks: list[StepRecord], calm: list[list[StepRecord]], usual_ns: float, lost_ns: float
) -> tuple[StepRecord, int | None, str, str]:
    """The step to show, the rank at fault if one is, the part that grew and the likely cause."""
    # Every rank is held to its own past, which is like with like whatever its role.
    past = grouped((step for other in calm for step in other), lambda step: step.rank)
    waits = waiting_parts([ranks]) if len(ranks) > 1 else (WAIT,)

    def growth(step: StepRecord) -> dict[str, float]:
        before = past.get(step.rank)
        return {
            part: ns - (median(time_in(other, part) for other in before) if before else 0)
            for part, ns in step.phases_ns.items()
            if part != _SAVING
        }

    def own_growth(step: StepRecord) -> float:
        grown = sum(ns for part, ns in growth(step).items() if part not in waits)
        return grown if step.rank in past else grown - min(usual_ns, grown / 2)

    own = {step.rank: own_growth(step) for step in ranks}
    step = max(ranks, key=lambda step: own[step.rank])
    grown = growth(step) or {OTHER: 0.0}
    if own[step.rank] < lost_ns / 3:
        part = max(grown, key=grown.__getitem__)
        # A rank that is not in the input may be the one that they all waited for.
        partial = len(ranks) < (run.world_size or 0) and part == WAIT
        return step, None, part, "unknown" if partial else cause_of(part)
    part = max((part for part in grown if part not in waits), key=grown.__getitem__, default=OTHER)
    at_fault = [rank for rank, ns in own.items() if ns > own[step.rank] / 2]
    cause = cause_of(part)
    alike = [other for other in ranks if run.roles.get(other.rank) == run.roles.get(step.rank)]
    if len(at_fault) == 1 and len(alike) > 1:
        blamed = blame([s for s in standings(alike, waits) if s.step is step], waits)
        if step.rank not in past or blamed.part == part:
            part, cause = blamed.part, blamed.cause
    sizes = [other.input_size for other in past.get(step.rank, ()) if other.input_size]
    if cause == "compute" and sizes and step.input_size >= _SLOW_RATIO * median(sizes):
        cause = "larger_inputs"
    return step, step.rank if len(at_fault) == 1 else None, part, cause


def judge_slow_steps(
    slow: Sequence[SlowStep], explained: Collection[tuple[int | None, str | None]]
) -> tuple[list[Finding], list[str]]:
    """One finding for each rank and part at fault, unless another finding has `explained` it."""
    findings = []
    slight: list[SlowStep] = []
    fresh = [one for one in slow if not {(one.rank, one.part), (None, one.part)} & {*explained}]
    for cause, same in grouped(fresh, lambda one: one.cause).items():
        numbers = numbers_of(one.step for one in same)
        span_ns = (numbers[-1] - numbers[0] + 1) * median(one.usual_ns for one in same)
        recurring = (
            cause in _RECURRING_CAUSES
            and len(numbers) >= _RECURRING_TIMES
            and sum(sorted(one.lost_ns for one in same)[:-1]) >= _RECURRING_SHARE * span_ns
        )
        if recurring:
            findings.append(_describe(same))
            continue
        clear = [one for one in same if one.beyond_noise]
        findings += map(_describe, grouped(clear, lambda one: (one.rank, one.part)).values())
        slight += [one for one in same if not one.beyond_noise]
    if not slight:
        return findings, []
    worst = max(slight, key=lambda one: one.lost_ns)
    note = (
        f"{sentence(listed('step', numbers_of(one.step for one in slight), most=5))} took longer "
        f"than usual, but no more than a busy machine explains. The worst, step "
        f"{worst.step.number}, lost {duration(worst.lost_ns)} {_where(worst.rank, worst.part)}."
    )
    return findings, [note]


def _where(rank: int | None, part: str) -> str:
    return place_in_words(part) + ("" if rank is None else f" on rank {rank}")


def _describe(same: list[SlowStep]) -> Finding:
    worst = max(same, key=lambda one: one.lost_ns)
    numbers = numbers_of(one.step for one in same)
    rank = worst.rank if len({one.rank for one in same}) == 1 else None
    lost_ns = sum(one.lost_ns for one in same)
    cause = cause_in_words(worst.cause)
    advice = ADVICE[worst.cause]
    if worst.part == WAIT and worst.cause == "unknown":
        cause, advice = "a rank that is not in the input, or the network", ADVICE["communication"]
    return Finding(
        kind="slow_step",
        rank=rank,
        phase=worst.part,
        cause=worst.cause,
        summary=f"{sentence(listed('step', numbers, most=4))} lost {duration(lost_ns)} "
        f"{_where(rank, worst.part)}. Likely cause: {cause}.",
        evidence=[
            f"Step {worst.step.number} took {duration(worst.took_ns)}, against "
            f"the usual {duration(worst.usual_ns)}. Rank {worst.step.rank} spent "
            f"{duration(time_in(worst.step, worst.part))} {place_in_words(worst.part)}."
        ],
        advice=advice,
        ranks=sorted({r for one in same for r in (one.ranks if one.rank is None else [one.rank])}),
        step=worst.step.number,
        steps=numbers,
        lost_ns=round(lost_ns),
        lost_share=round(lost_ns / sum(one.usual_ns + one.lost_ns for one in same), 4),
        trace_id=worst.step.trace_id,
    )
