"""Ranks that keep the others waiting, step after step or again and again."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, median, pstdev, stdev

from otelprof._core.step_record import StepRecord
from otelprof._verdict.causes import ADVICE, COMPUTE_PARTS, cause_in_words, place_in_words
from otelprof._verdict.compare import (
    WAIT,
    Blame,
    Standing,
    blame,
    standings,
    time_in,
    waiting_parts,
    without_worst,
)
from otelprof._verdict.evidence import grouped, peer_groups
from otelprof._verdict.finding import Finding, count, duration, listed, numbers_of
from otelprof._verdict.run import Run

# A straggler costs at least this share of the time of the steps it affects.
_SHARE = 0.10
_LEAST_NS = 1_000_000
# With few steps to go on, more is asked: this much, divided by their number.
_SHARE_IF_FEW = 0.30
_LEAST_NS_IF_FEW = 15_000_000
# Standard errors by which the loss must stand out from the noise.
_CERTAINTY = 4.5
# A fault that began or ended in mid-run was picked from many stretches, so it must be clearer.
_STRETCH_STEPS = 8
_STRETCH_SHARE = 0.15
_STRETCH_CERTAINTY = 7.0
_PEERS_FOR_NOISE = 16


def find_stragglers(run: Run, steps: Sequence[StepRecord]) -> tuple[list[Finding], list[str]]:
    """Findings, and notes on what looks like one but is not certain."""
    findings, notes = [], []
    for sets in peer_groups(run, steps):
        waits = waiting_parts(sets)
        every = (standing for ranks in sets for standing in standings(ranks, waits))
        histories = grouped(every, lambda standing: standing.step.rank)
        found = [
            _describe(run, *case, history, waits)
            for history in histories.values()
            if (case := _judge(history, waits))
        ]
        findings += found
        if not found and (note := _suspicion(list(histories.values()), waits)):
            notes.append(note)
    return findings, notes


def _is_late(standing: Standing) -> bool:
    return standing.excess_ns >= max(_LEAST_NS, _SHARE * standing.step.total_ns)


def _judge(history: list[Standing], waits: Sequence[str]) -> tuple[list[Standing], Blame] | None:
    # One rank often saves for all of them. That makes a slow step, not a slow rank.
    history = [standing for standing in history if not time_in(standing.step, "checkpoint")]
    if blamed := _convict(history, waits, _SHARE, _CERTAINTY):
        return history, blamed
    stretch = _worst_stretch(history)
    if sum(map(_is_late, stretch)) >= _STRETCH_STEPS and (
        blamed := _convict(stretch, waits, _STRETCH_SHARE, _STRETCH_CERTAINTY)
    ):
        return stretch, blamed
    return None


def _convict(
    history: list[Standing], waits: Sequence[str], share: float, certainty: float
) -> Blame | None:
    """Blame a rank if its loss is repeated, large, and beyond the noise in the part concerned."""
    steps = len(history)
    lates = [standing for standing in history if _is_late(standing)]
    if not lates or len(lates) < min(steps, 3):
        return None
    lost_ns = fmean(without_worst([standing.excess_ns for standing in history]))
    step_ns = fmean(without_worst([standing.step.total_ns for standing in history]))
    if lost_ns < share * step_ns:
        return None

    blamed = blame(lates, waits)
    parts = [blamed.part]
    if blamed.part in COMPUTE_PARTS:
        parts = [part for part in COMPUTE_PARTS if part not in waits]
    usual = [standing.usual_ns(*parts) for standing in history]
    more = [time_in(s.step, *parts) - ns for s, ns in zip(history, usual, strict=True)]
    # The scheduler delays a part in proportion to its length, so a short one is rarely hit.
    exposure = min(1.0, 2 * fmean(usual) / max(1.0, step_ns - lost_ns))
    least_ns = _LEAST_NS + _LEAST_NS_IF_FEW * max(exposure, 0.3) / steps**2
    if lost_ns < max(least_ns, (share + _SHARE_IF_FEW * exposure / steps) * step_ns):
        return None
    noise_ns = _noise(history, parts)
    if steps >= 3:
        noise_ns = min(noise_ns, stdev(more))
    noise_ns = max(noise_ns, 0.05 * fmean(usual), 0.01 * step_ns)
    return blamed if fmean(without_worst(more)) * sqrt(steps) >= certainty * noise_ns else None


def _noise(history: Sequence[Standing], parts: Sequence[str]) -> float:
    """How much the peers' time in these parts varies by itself."""
    peers = (peer for standing in history for peer in standing.peers()[:_PEERS_FOR_NOISE])
    if len(history) < 3:
        return pstdev([time_in(peer, *parts) for peer in peers])
    by_rank = grouped(peers, lambda peer: peer.rank).values()
    spreads = [stdev([time_in(s, *parts) for s in steps]) for steps in by_rank if len(steps) > 1]
    return 1.2 * median(spreads) if spreads else float("inf")


def _worst_stretch(history: list[Standing]) -> list[Standing]:
    """The consecutive steps over which the loss most exceeds what is tolerated."""
    best, bounds = 0.0, (0, 0)
    gain, start = 0.0, 0
    for at, standing in enumerate(history):
        if gain <= 0:
            gain, start = 0.0, at
        gain += standing.excess_ns / max(1, standing.step.total_ns) - _SHARE / 2
        if gain > best:
            best, bounds = gain, (start, at + 1)
    return history[bounds[0] : bounds[1]]


def _describe(
    run: Run, affected: list[Standing], blamed: Blame, history: list[Standing], waits: Sequence[str]
) -> Finding:
    lates = sorted(filter(_is_late, affected), key=lambda standing: standing.excess_ns)
    typical = lates[len(lates) // 2].step
    lost_ns = sum(standing.excess_ns for standing in affected)
    share = lost_ns / sum(standing.step.total_ns for standing in affected)

    def beside_peers(*parts: str) -> str:
        own = fmean(time_in(late.step, *parts) for late in lates)
        usual = fmean(late.usual_ns(*parts) for late in lates)
        return f"{duration(own)}, against its peers' {duration(usual)}"

    late_steps = numbers_of(late.step for late in lates)
    evidence = [
        f"It was late in {len(lates):,} of the {count(len(history), 'step')} compared: "
        f"{listed('step', late_steps, most=4)}.",
        f"In those, its time {place_in_words(blamed.part)} was {beside_peers(blamed.part)}.",
    ]
    if any(late.usual_ns(*waits) > time_in(late.step, *waits) for late in lates):
        where = (
            "in collectives" if len(waits) == 1 else f"for the others, {place_in_words(waits[1])}"
        )
        evidence.append(f"It waited less {where}: {beside_peers(*waits)}.")
    if blamed.cause == "larger_inputs":
        evidence.append(f"Its inputs were {blamed.input_ratio:.2f} times the size of theirs.")
    return Finding(
        kind="straggler",
        phase=blamed.part,
        cause=blamed.cause,
        summary=f"Rank {typical.rank} is slow {place_in_words(blamed.part)}, which costs "
        f"{duration(lost_ns / len(affected))} a step ({share:.0%}). "
        f"Likely cause: {cause_in_words(blamed.cause)}.",
        evidence=evidence,
        advice=ADVICE[blamed.cause],
        lost_ns=round(lost_ns),
        lost_share=round(share, 4),
    ).seen_in([late.step for late in lates], typical)


def _suspicion(histories: list[list[Standing]], waits: Sequence[str]) -> str | None:
    """With few steps, say who waited least, and why that convicts no one."""
    if max(map(len, histories)) >= _STRETCH_STEPS:
        return None
    history = min(histories, key=lambda steps: fmean(time_in(s.step, WAIT) for s in steps))
    own_ns = fmean(time_in(standing.step, WAIT) for standing in history)
    usual_ns = fmean(standing.usual_ns(WAIT) for standing in history)
    step_ns = fmean(standing.step.total_ns for standing in history)
    if usual_ns - own_ns < max(_LEAST_NS, _SHARE * step_ns):
        return None
    note = (
        f"Rank {history[0].step.rank} waited least in collectives ({duration(own_ns)}, against "
        f"its peers' {duration(usual_ns)}), "
    )
    if fmean(standing.excess_ns for standing in history) < (usual_ns - own_ns) / 2:
        return note + "mostly because it began later, so what held it up is not in the profile."
    place = place_in_words(blame(history, waits).part)
    return note + f"and took longer {place}. More steps would tell that from noise."
