"""What a job pays with no window, and with the default schedule over a long run.

The small transformer's sequences are as long as makes a step of 30 ms on this machine. Two
processes run it, and one is profiled. One may be the faster for good, so each takes both parts.

On a shared machine neighbouring steps differ by a tenth, which hides a fraction of a percent. So
with no window the two run at once on one core, where the kernel interleaves them every few
milliseconds, and the figure is processor time for each step, of all threads. It errs high: steps
take twice as long by the clock, so chores that go by the clock count double. A pair with no
profiler at all shows what is left of the noise.

The long run is the default schedule's cycle, run whole. There the processes take turns and the
figure compares total wall times, so the window, any wait and every rare slow step count.
"""

import multiprocessing
import os
import sys
import time
from functools import partial
from statistics import fmean, median, stdev
from unittest import mock

from numpy import interp

from benchmarks import models, pairs
from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings

_SETTLING_S, _ROUND_S = 1.5, 5.0
# By chance, glibc gives one process's memory back after each step, which costs it over 1%.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


def tokens_for_a_step() -> int:
    steps = {tokens: models.small_transformer(tokens) for tokens in range(8, 193, 8)}
    # In several passes, because the machine's speed drifts.
    passes = [{tokens: pairs.seconds_of(steps[tokens]) for tokens in steps} for _ in range(25)]
    return min(steps, key=lambda tokens: abs(median(one[tokens] for one in passes) - pairs.STEP_S))


def processor_s_a_step(step: pairs.Step, begin: float, end: float) -> float:
    """Between two times on the monotonic clock, so that both processes count the same stretch."""
    clock, used = [time.monotonic()], [time.process_time()]
    while clock[-1] < end + 4 * pairs.STEP_S:
        step()
        clock.append(time.monotonic())
        used.append(time.process_time())
    steps_at, used_at = (interp([begin, end], clock, run) for run in (range(len(clock)), used))
    return (used_at[1] - used_at[0]) / (steps_at[1] - steps_at[0])


def usual_step(
    name: str, pipes: list, first: int | None, rounds: int, at_most: float | None = None
) -> Result:
    ratios, plain_s = [], []
    for parts in [pipes, pipes[::-1]] * (rounds // 2):
        with pairs.started(*parts, first):
            begin = time.monotonic() + _SETTLING_S
            for pipe in parts:
                pipe.send(partial(processor_s_a_step, begin=begin, end=begin + _ROUND_S))
            ours, plain = (pipe.recv() for pipe in parts)
        ratios.append(ours / plain)
        plain_s.append(plain)
    swapped = [fmean(ratios[at : at + 2]) for at in range(0, len(ratios), 2)]
    name += f" (standard error {stdev(swapped) / len(swapped) ** 0.5:.4f})"
    step_ms = fmean(plain_s) * 1e3
    return Result(name, fmean(ratios) * step_ms, step_ms, "ms", at_most)


def long_run(pipes: list) -> Result:
    first = pairs.QUIET_STEP - pairs.SETTLING_STEPS
    times = [
        pair
        for parts in (pipes, pipes[::-1])
        for pair in pairs.take_turns(*parts, first, pairs.CYCLE_STEPS)
    ]
    ours_s, plain_s = map(sum, zip(*times, strict=True))
    return Result("the default schedule over a long run", ours_s, plain_s, "s", at_most=1.01)


def measure():
    # distilgpt2's steps of seconds vary by far more than this cost, so it would show only noise.
    with surroundings(), mock.patch.dict(os.environ, _STEADY_HEAP):
        # In a process with the same heap settings as the jobs.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            tokens = pool.apply(tokens_for_a_step)
        with pairs.two_jobs(partial(models.small_transformer, tokens)) as pipes:
            yield usual_step("a step with no window", pipes, pairs.QUIET_STEP, 64, at_most=1.005)
            yield usual_step("a step with no profiler on either side", pipes, pairs.NO_PROFILER, 24)
            yield long_run(pipes)


if __name__ == "__main__":
    sys.exit(show(measure()))
