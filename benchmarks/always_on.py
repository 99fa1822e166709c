"""What a job pays with no window, and with the default schedule over a long run.

The small transformer's sequences are as long as makes a step of 30 ms on this machine. Two
processes take turns of four steps on one core, and only one is profiled. Neighbouring steps see the
same machine, so their ratios resolve a fraction of a percent. A pair with no profiler at all shows
what is left of the noise.

The long run is the default schedule's cycle once its gaps have stopped growing, run whole. Its
figure compares total times, so the window and every rare slow step count.
"""

import contextlib
import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean, median
from unittest import mock

from benchmarks import models
from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings
from otelprof._record.schedule import RECORD_AND_SAVE, backoff_schedule

_STEP_S = 0.030
_ROUNDS, _ROUND_STEPS, _SETTLING_STEPS, _TURN_STEPS = 6, 200, 32, 4
# By chance, glibc gives one process's memory back after each step, which costs it over 1%.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
_NO_PROFILER = None


def seconds_of(step, profiler=None) -> float:
    began = time.perf_counter()
    step()
    if profiler:
        profiler.step()
    return time.perf_counter() - began


def tokens_for_a_step() -> int:
    def error_s(tokens: int) -> float:
        step = models.small_transformer(tokens)
        return abs(median(seconds_of(step) for _ in range(15)) - _STEP_S)

    return min(range(8, 193, 8), key=error_s)


def serve(pipe, make_step) -> None:
    """Takes the step at which to start the default schedule, then a turn for each request."""
    import otelprof.torch

    logging.getLogger("otelprof").setLevel(logging.ERROR)
    step = make_step()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    while True:
        profiler = None
        if (first := pipe.recv()) is not _NO_PROFILER:
            options = {"schedule": backoff_schedule, "start_step": first, "record_shapes": True}
            profiler = otelprof.torch.profile(**options)
        with profiler or contextlib.nullcontext():
            # After the shipper has started, which keeps all the cores.
            if cores:
                os.sched_setaffinity(0, {max(cores)})
            pipe.send("ready")
            while pipe.recv():
                pipe.send([seconds_of(step, profiler) for _ in range(_TURN_STEPS)])
        if cores:
            os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def two_jobs(make_step) -> Iterator[list]:
    spawning = multiprocessing.get_context("spawn")
    ends = [spawning.Pipe() for _ in range(2)]
    jobs = [spawning.Process(target=serve, args=(far, make_step), daemon=True) for _, far in ends]
    for job in jobs:
        job.start()
    pipes = [near for near, _ in ends]
    try:
        yield pipes
        # An answer says that the last profiler has stopped.
        paired_steps(*pipes, _NO_PROFILER, 0)
    finally:
        for job in jobs:
            job.terminate()
            job.join()


def paired_steps(profiled, plain, first: int | None, steps: int) -> list[tuple[float, float]]:
    """The times of `steps` steps, after some for the profiler and its shipper to start in."""
    profiled.send(first), plain.send(_NO_PROFILER)
    profiled.recv(), plain.recv()
    pairs = []
    while len(pairs) < _SETTLING_STEPS + steps:
        profiled.send(True)
        ours = profiled.recv()
        plain.send(True)
        pairs += zip(ours, plain.recv(), strict=True)
    profiled.send(False), plain.send(False)
    return pairs[_SETTLING_STEPS:][:steps]


def usual_step(name: str, pipes: list, first: int | None, at_most: float | None = None) -> Result:
    ratios, plain_s = [], []
    # One process may be the faster for good, so each takes both parts.
    for parts in [pipes, pipes[::-1]] * _ROUNDS:
        pairs = paired_steps(*parts, first, _ROUND_STEPS)
        ratios.append(median(ours / plain for ours, plain in pairs))
        plain_s += (plain for _, plain in pairs)
    ratio = geometric_mean([median(ratios[::2]), median(ratios[1::2])])
    step_ms = median(plain_s) * 1e3
    return Result(name, ratio * step_ms, step_ms, "ms", at_most)


def long_run(pipes: list, first: int, steps: int) -> Result:
    pairs = [
        pair
        for parts in (pipes, pipes[::-1])
        for pair in paired_steps(*parts, first - _SETTLING_STEPS, steps)
    ]
    ours_s, plain_s = map(sum, zip(*pairs, strict=True))
    return Result("the default schedule over a long run", ours_s, plain_s, "s", at_most=1.01)


def measure() -> list[Result]:
    *_, before, last = (at for at in range(50_000) if backoff_schedule(at) is RECORD_AND_SAVE)
    quiet = before + 100
    # distilgpt2's steps of seconds vary by far more than this cost, so it would show only noise.
    with surroundings(), mock.patch.dict(os.environ, _STEADY_HEAP):
        # In a process with the same heap settings as the jobs.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            tokens = pool.apply(tokens_for_a_step)
        with two_jobs(partial(models.small_transformer, tokens)) as pipes:
            return [
                usual_step("a step with no profiler on either side", pipes, _NO_PROFILER),
                usual_step("a step with no window", pipes, quiet, at_most=1.005),
                long_run(pipes, quiet, last - before),
            ]


if __name__ == "__main__":
    sys.exit(show(measure()))
