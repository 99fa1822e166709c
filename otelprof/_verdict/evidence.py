"""Which steps say something about the job's health, and which ranks can be compared in them."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import median
from typing import TypeVar

from msgspec import Struct

from otelprof._core.step_record import StepKey, StepRecord
from otelprof._verdict.run import Run

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

_START_UP_STEPS = 5
_START_UP_RATIO = 1.5
_PAUSE_SHARE = 0.05
_BACKLOG_RATIO = 1.25
_CUT_SHORT = ("failed", "died", "stalled", "recovered")


class Evidence(Struct):
    steps: list[StepRecord]
    # Why each of the other steps is left out: `start-up`, `paused`, `idle`, `cut short`,
    # `backlog` or `unmarked`.
    excluded: dict[StepKey, str]


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def select_evidence(run: Run) -> Evidence:
    """What disturbs one rank makes the others wait, so a step is left out on all or on none."""
    ordered = sorted(run.steps, key=lambda step: (step.key, step.rank))
    by_step = grouped(ordered, lambda step: step.key)
    stalled = {stall.step for stall in run.stalls if stall.kind == "stall"}
    # A pause between two steps is reported with the first, and lengthens the second.
    pauses = {stall.step or 0 for stall in run.stalls if stall.kind != "stall"}
    excluded = {}
    for key, ranks in by_step.items():
        if ranks[0].number is None:
            excluded[key] = "unmarked"
        elif ranks[0].number in stalled or any(s.error or s.reason in _CUT_SHORT for s in ranks):
            excluded[key] = "cut short"
        elif key[1] in pauses or key[1] - 1 in pauses:
            excluded[key] = "idle"
        elif any(s.disturbed or s.paused_ns > _PAUSE_SHARE * s.duration_ns for s in ranks):
            excluded[key] = "paused"
    whole = {key: ranks for key, ranks in by_step.items() if key not in excluded}
    excluded |= dict.fromkeys(_stubs(whole), "cut short")
    excluded |= dict.fromkeys(_backlogged(whole), "backlog")
    whole = {key: ranks for key, ranks in whole.items() if key not in excluded}
    excluded |= dict.fromkeys(_start_up(whole, min(by_step, default=(0, 0))), "start-up")
    return Evidence([step for step in ordered if step.key not in excluded], excluded)


def _length(ranks: Iterable[StepRecord]) -> float:
    return median(step.duration_ns for step in ranks)


def _stubs(by_step: dict[StepKey, list[StepRecord]]) -> Iterable[StepKey]:
    """torch opens one more step as its profiler stops, and saves the few microseconds of it."""
    for (lap, number), ranks in by_step.items():
        before = [by_step[key] for back in (1, 2, 3) if (key := (lap, number - back)) in by_step]
        last = before and (lap, number + 1) not in by_step
        if last and _length(ranks) < min(map(_length, before)) / 20:
            yield lap, number


def _backlogged(by_step: dict[StepKey, list[StepRecord]]) -> Iterable[StepKey]:
    """A device that lags its host spent part of a window's first step on unrecorded ones."""
    for (lap, number), ranks in by_step.items():
        first = (lap, number - 1) not in by_step and (lap, number + 1) in by_step
        if first and any(s.device and s.total_ns > _BACKLOG_RATIO * s.duration_ns for s in ranks):
            yield lap, number


def _start_up(by_step: dict[StepKey, list[StepRecord]], first: StepKey) -> Iterable[StepKey]:
    """Step 0, and the first steps seen for as long as they compile or are slow."""
    keys = list(by_step)
    for at, key in enumerate(keys[:_START_UP_STEPS]):
        ranks = by_step[key]
        # A rank that shipped a step as slow had a baseline by then.
        if key[1] - first[1] >= _START_UP_STEPS or any(step.baseline_ns for step in ranks):
            return
        later = [_length(by_step[other]) for other in keys[at + 1 : at + 21]]
        slow = later and _length(ranks) > _START_UP_RATIO * median(later)
        compiles = key[1] < _START_UP_STEPS and any(step.compilations for step in ranks)
        if not (key == (0, 0) or slow or compiles):
            return
        yield key


def fair_sample(steps: Sequence[StepRecord], lasting: float = math.inf) -> list[StepRecord]:
    """Without steps that are here only because they were slow, unless `lasting` are in a row."""
    by_step = grouped(steps, lambda step: step.key)
    stretches = grouped(enumerate(sorted(by_step)), lambda at: (at[1][0], at[1][1] - at[0]))
    fair: list[StepRecord] = []
    for stretch in stretches.values():
        ranks = [by_step[key] for _, key in stretch]
        if len(ranks) >= lasting or not all(any(s.baseline_ns for s in step) for step in ranks):
            fair += itertools.chain(*ranks)
    return fair


def peer_groups(run: Run, steps: Iterable[StepRecord]) -> list[list[list[StepRecord]]]:
    """For each role, the sets of two or more ranks that took a step under the same conditions."""
    alike = grouped(steps, lambda step: (run.roles.get(step.rank), step.key, step.profiled))
    sets = (ranks for ranks in alike.values() if len(ranks) > 1)
    return list(grouped(sets, lambda ranks: run.roles.get(ranks[0].rank)).values())
