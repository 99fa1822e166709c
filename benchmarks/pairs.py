"""Two processes that run the same training step on one core. Either can have a profiler."""

import contextlib
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator

from otelprof._record.schedule import RECORD_AND_SAVE, backoff_schedule

# The step that the always-on target speaks of.
STEP_S = 0.030
NO_PROFILER = None
SETTLING_STEPS = 32
_TURN_STEPS = 4

*_, _BEFORE, _LAST = (at for at in range(50_000) if backoff_schedule(at) is RECORD_AND_SAVE)
# The default schedule's cycle once its gaps have stopped growing, and a step far from a window.
CYCLE_STEPS, QUIET_STEP = _LAST - _BEFORE, _BEFORE + 100

Step = Callable[[], None]


def seconds_of(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def _serve(pipe, make_step: Callable[[], Step]) -> None:
    """Takes the step at which to start the default schedule, then functions to call with a step."""
    import otelprof.torch

    logging.getLogger("otelprof").setLevel(logging.ERROR)
    train, profiler = make_step(), None
    cores = os.sched_getaffinity(0)

    def step() -> None:
        train()
        if profiler:
            profiler.step()

    while True:
        profiler = None
        if (first := pipe.recv()) is not NO_PROFILER:
            options = {"schedule": backoff_schedule, "start_step": first, "record_shapes": True}
            profiler = otelprof.torch.profile(**options)
        with profiler or contextlib.nullcontext():
            # After the shipper has started, which keeps all the cores.
            os.sched_setaffinity(0, {max(cores)})
            pipe.send("ready")
            while function := pipe.recv():
                pipe.send(function(step))
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def two_jobs(make_step: Callable[[], Step]) -> Iterator[list]:
    spawning = multiprocessing.get_context("spawn")
    ends = [spawning.Pipe() for _ in range(2)]
    jobs = [spawning.Process(target=_serve, args=(far, make_step), daemon=True) for _, far in ends]
    for job, (_, far) in zip(jobs, ends, strict=True):
        job.start()
        far.close()  # Or a job that died would be waited for.
    pipes = [near for near, _ in ends]
    try:
        yield pipes
        # An answer says that the last profiler has stopped.
        with started(*pipes, NO_PROFILER):
            pass
    finally:
        for job in jobs:
            job.terminate()
            job.join()


@contextlib.contextmanager
def started(profiled, plain, first: int | None) -> Iterator[None]:
    profiled.send(first), plain.send(NO_PROFILER)
    profiled.recv(), plain.recv()
    yield
    profiled.send(None), plain.send(None)


def _turn(step: Step) -> list[float]:
    return [seconds_of(step) for _ in range(_TURN_STEPS)]


def take_turns(profiled, plain, first: int | None, steps: int) -> list[tuple[float, float]]:
    """The wall times of `steps` steps, after some for the profiler and its shipper to start in."""
    pairs = []
    with started(profiled, plain, first):
        while len(pairs) < SETTLING_STEPS + steps:
            profiled.send(_turn)
            ours = profiled.recv()
            plain.send(_turn)
            pairs += zip(ours, plain.recv(), strict=True)
    return pairs[SETTLING_STEPS:][:steps]
