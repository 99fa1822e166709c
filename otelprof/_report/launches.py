"""Sorts the processes in OTLP data into launches, and counts each of their steps once.

A run id cannot say which processes ran together, as users reuse theirs. Nor can a trace id say
that a step is new: a profile that is sent again, moved in time or grouped otherwise, gets others.
"""

from collections.abc import Sequence

from otelprof._core.model import StepSpans
from otelprof._read.otlp.spans import Process
from otelprof._verdict.evidence import grouped


def group_launches(processes: Sequence[Process], as_one: bool = False) -> list[list[Process]]:
    """Launches in the order that they began. With `as_one`, run ids are not told apart."""
    launches: list[list[Process]] = []
    named = grouped(processes, lambda p: ("" if as_one else p.identity.run_id, p.identity.attempt))
    for namesakes in named.values():
        found: list[dict[int, Process]] = []
        for cluster in sorted(_sharing_traces(namesakes), key=_start_ns):
            for ranks in _without_repeats(cluster):
                if found and found[-1].keys().isdisjoint(ranks):
                    found[-1] |= ranks
                else:
                    found.append(ranks)
        launches += [list(ranks.values()) for ranks in found]
    return sorted(launches, key=_start_ns)


def _start_ns(processes: Sequence[Process]) -> int:
    return min(process.steps[0].step.start_ns for process in processes)


def _sharing_traces(processes: Sequence[Process]) -> list[list[Process]]:
    leaders = {process: process for process in processes}

    def leader(process: Process) -> Process:
        while leaders[process] is not process:
            leaders[process] = leaders[leaders[process]]
            process = leaders[process]
        return process

    first_in: dict[str | None, Process] = {}
    for process in processes:
        for shipped in process.steps:
            leaders[leader(process)] = leader(first_in.setdefault(shipped.trace_id, process))
    return list(grouped(processes, leader).values())


def _without_repeats(cluster: list[Process]) -> list[dict[int, Process]]:
    """Launches that could not agree on a nonce share their traces, but never a process."""
    launches: list[dict[int, Process]] = []
    for process in sorted(cluster, key=lambda process: _start_ns([process])):
        if not launches or process.identity.rank in launches[-1]:
            launches.append({})
        launches[-1][process.identity.rank] = process
    return launches


def without_repeated_steps(steps: Sequence[StepSpans]) -> list[StepSpans]:
    """One process's steps, in their order. Of a step's copies, the fullest is kept."""
    kept: set[int] = set()
    for copies in grouped(steps, lambda s: (*_number_and_length(s), s.step.start_ns)).values():
        # One trace can hold a step and additions to it, which have the same times.
        fullest = max(copies, key=lambda shipped: len(shipped.slices))
        kept.update(id(shipped) for shipped in copies if shipped.trace_id == fullest.trace_id)
    return _without_moved_copies([shipped for shipped in steps if id(shipped) in kept])


def _without_moved_copies(steps: list[StepSpans]) -> list[StepSpans]:
    """Spans need not say how far they were moved. Then a copy shows only in its lengths."""
    moved: set[int] = set()
    for first, *others in grouped(steps, _number_and_length).values():
        # With a coarse clock, two real steps can be alike. Those lie whole microseconds apart.
        moved.update(id(s) for s in others if (s.step.start_ns - first.step.start_ns) % 1000)
    # With a fine clock, only a few are alike by chance.
    if 4 * len(moved) < len(steps):
        return steps
    return [shipped for shipped in steps if id(shipped) not in moved]


def _number_and_length(shipped: StepSpans) -> tuple[int | None, int]:
    step = shipped.step
    return step.number if shipped.numbered else None, step.end_ns - step.start_ns
