"""What a job pays with no window, and with the default schedule over a long run.

Two processes take turns on one core, step by step, and only one is profiled. Neighbouring steps
see the same machine, so the median of their ratios resolves a fraction of a percent. The long run
is computed: that ratio, plus the measured cost of a window times the schedule's windows.
"""

import contextlib
import logging
import multiprocessing
import os
import sys
import time
from statistics import median

from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings
from otelprof._record.schedule import RECORD_AND_SAVE, backoff_schedule

_LONG_RUN_STEPS = 100_000
# A cycle ends with a warm-up step and two recorded ones. The next step is slower too.
_CYCLE_STEPS, _DISTURBED_STEPS = 12, 4


def serve(pipe, model: str) -> None:
    """Takes an order (profiled or not, with which wait), then does a step for each request."""
    import otelprof.torch
    from benchmarks import models

    logging.getLogger("otelprof").setLevel(logging.ERROR)
    step = getattr(models, model)()
    for _ in range(3):
        step()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    while (wait := pipe.recv()) is not None:
        plan = otelprof.schedule(wait=wait, warmup=1, active=2)
        profiler = otelprof.torch.profile(schedule=plan, record_shapes=True) if wait else None
        with profiler or contextlib.nullcontext():
            # After the shipper has started, which keeps all the cores.
            if cores:
                os.sched_setaffinity(0, {max(cores)})
            pipe.send("ready")
            while pipe.recv():
                began = time.perf_counter()
                step()
                if profiler:
                    profiler.step()
                pipe.send(time.perf_counter() - began)
        if cores:
            os.sched_setaffinity(0, cores)


def paired_steps(profiled, plain, wait: int, steps: int) -> list[tuple[float, float]]:
    profiled.send(wait), plain.send(0)
    profiled.recv(), plain.recv()
    pairs = []
    for _ in range(steps):
        profiled.send(True)
        ours = profiled.recv()
        plain.send(True)
        pairs.append((ours, plain.recv()))
    profiled.send(False), plain.send(False)
    return pairs


def measure_model(model: str, rounds: int, steps: int, windows: int) -> list[Result]:
    spawning = multiprocessing.get_context("spawn")
    ends = [spawning.Pipe() for _ in range(2)]
    workers = [spawning.Process(target=serve, args=(far, model), daemon=True) for _, far in ends]
    for worker in workers:
        worker.start()
    first, second = (near for near, _ in ends)
    # One process may be the faster for good, so each takes both parts.
    ratios, plain_s = [], []
    for pipes in [(first, second), (second, first)] * rounds:
        pairs = paired_steps(*pipes, 10**9, steps)[steps // 5 :]
        ratios.append(median(ours / plain for ours, plain in pairs))
        plain_s += (plain for _, plain in pairs)
    ratio, step_s = (median(ratios[::2]) * median(ratios[1::2])) ** 0.5, median(plain_s)

    pairs = paired_steps(first, second, _CYCLE_STEPS - 3, _CYCLE_STEPS * windows + 1)
    window_s = median(
        sum(ours - plain for ours, plain in pairs[end + 1 - _DISTURBED_STEPS - 1 : end + 1])
        for end in range(_CYCLE_STEPS, len(pairs), _CYCLE_STEPS)
    )
    for pipe, worker in zip((first, second), workers, strict=True):
        pipe.send(None)
        worker.join()
    count = sum(backoff_schedule(step) is RECORD_AND_SAVE for step in range(_LONG_RUN_STEPS))
    long_s = _LONG_RUN_STEPS * step_s
    name = model.replace("_", " ")
    return [
        Result(f"{name}: a step with no window", ratio * step_s * 1e3, step_s * 1e3, "ms", 1.005),
        Result(
            f"{name}: a window's whole cost, against a step", window_s * 1e3, step_s * 1e3, "ms"
        ),
        Result(f"{name}: a long run", long_s * ratio + count * window_s, long_s, "s", at_most=1.01),
    ]


def measure() -> list[Result]:
    # distilgpt2's steps of seconds vary by far more than this cost, so it would show only noise.
    with surroundings():
        return measure_model("small_transformer", 4, 150, 7)


if __name__ == "__main__":
    sys.exit(show(measure()))
