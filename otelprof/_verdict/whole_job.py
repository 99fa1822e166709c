"""Trouble that no single rank is to blame for: too little data, and compiling again and again."""

from collections.abc import Sequence
from statistics import fmean, median, median_low

from otelprof._core.step_record import StepRecord
from otelprof._verdict.causes import ADVICE
from otelprof._verdict.compare import WAIT, time_in
from otelprof._verdict.evidence import grouped, peer_groups
from otelprof._verdict.finding import Finding, count, duration, listed, numbers_of, sentence
from otelprof._verdict.run import Run

_STARVED_SHARE = 0.30
_STARVED_NS = 5_000_000
_RECOMPILING_STEPS = 2
_COMMUNICATION_SHARE = 0.40
_UNEVEN_SHARE = 0.10


def find_starvation(run: Run, steps: Sequence[StepRecord]) -> list[Finding]:
    """Most ranks of a role spend much of their time waiting for data."""
    findings = []
    for role, alike in grouped(steps, lambda step: run.roles.get(step.rank)).items():
        by_rank = grouped(alike, lambda step: step.rank)
        shares = {rank: _share_of_data(history) for rank, history in by_rank.items()}
        share = median_low(shares.values())
        starved = [step for step in alike if shares[step.rank] >= share and _waits_for_data(step)]
        if share < _STARVED_SHARE or not starved:
            continue
        ranks = [rank for rank in sorted(shares) if shares[rank] >= _STARVED_SHARE]
        lost_ns = median(sum(time_in(step, "data") for step in by_rank[rank]) for rank in ranks)
        seen = len({step.key for step in alike})
        findings.append(
            Finding(
                kind="data_starved",
                phase="data",
                cause="data",
                summary=f"{f'Role {role}' if role else 'The job'} is starved of data: it waits "
                f"{duration(lost_ns / seen)} a step for it ({share:.0%}).",
                evidence=[f"Seen on {listed('rank', ranks)}, over {count(seen, 'step')}."],
                advice=ADVICE["data"],
                lost_ns=round(lost_ns),
                lost_share=round(share, 4),
                role=role,
            ).seen_in(starved, starved[len(starved) // 2], ranks)
        )
    return findings


def _waits_for_data(step: StepRecord) -> bool:
    return time_in(step, "data") >= max(_STARVED_NS, _STARVED_SHARE * step.total_ns)


def _share_of_data(history: list[StepRecord]) -> float:
    """Without the worst step, which alone is a slow step and not starvation."""
    fair = sorted(history, key=lambda s: time_in(s, "data"))
    fair = fair[:-1] or fair
    return sum(time_in(step, "data") for step in fair) / max(1, sum(s.total_ns for s in fair))


def find_recompiling(steps: Sequence[StepRecord]) -> list[Finding]:
    compiling = [step for step in steps if step.compilations]
    by_step = grouped(compiling, lambda step: step.key).values()
    if len(by_step) < _RECOMPILING_STEPS:
        return []
    slowest = [max(ranks, key=lambda step: time_in(step, "compile")) for ranks in by_step]
    worst = max(slowest, key=lambda step: time_in(step, "compile"))
    lost_ns = sum(time_in(step, "compile") for step in slowest)
    ranks = sorted({step.rank for step in compiling})
    return [
        Finding(
            kind="recompiling",
            phase="compile",
            cause="recompilation",
            summary=f"{sentence(listed('rank', ranks))} compiled again in "
            f"{count(len(by_step), 'step')} after start-up, which cost {duration(lost_ns)}.",
            evidence=[f"Seen in {listed('step', numbers_of(compiling))}."],
            advice=ADVICE["recompilation"],
            lost_ns=lost_ns,
            lost_share=round(lost_ns / max(1, sum(step.total_ns for step in slowest)), 4),
        ).seen_in(compiling, worst)
    ]


def note_balance(run: Run, steps: Sequence[StepRecord]) -> list[str]:
    """Costs of the job's design, which are worth knowing but are not faults."""
    notes = []
    for sets in peer_groups(run, steps):
        role = run.roles.get(sets[0][0].rank)
        of_role = f" of role {role}" if role else ""
        step_ns = max(1.0, fmean(ranks[0].total_ns for ranks in sets))
        least = fmean(min(time_in(step, WAIT) for step in ranks) for ranks in sets) / step_ns
        if least >= _COMMUNICATION_SHARE:
            notes.append(
                f"Even the rank{of_role} that waits least spends {least:.0%} of a step in "
                "collectives, so communication sets the pace."
            )
        uneven = [ns for ranks in sets if (ns := _lost_to_largest_input(ranks))]
        share = sum(uneven) / len(sets) / step_ns
        if share >= _UNEVEN_SHARE and 2 * len(uneven) > len(sets) > 2:
            notes.append(
                f"Ranks{of_role} get inputs of different sizes, and waiting for the one with the "
                f"largest takes {share:.0%} of a step."
            )
    return notes


def _lost_to_largest_input(ranks: Sequence[StepRecord]) -> float:
    largest = max(ranks, key=lambda step: step.input_size)
    if largest.input_size <= 1.1 * fmean(step.input_size for step in ranks):
        return 0.0
    return max(0.0, fmean(time_in(step, WAIT) for step in ranks) - time_in(largest, WAIT))
