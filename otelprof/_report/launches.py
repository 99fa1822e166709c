"""Which processes in OTLP data ran together. A run id alone cannot say, as users reuse theirs."""

from collections.abc import Sequence

from otelprof._read.otlp.lines import Process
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

    first_in: dict[str, Process] = {}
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
