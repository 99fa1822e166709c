"""What a job on a CUDA device pays with no window, before and after it has had one.

Two processes take turns of four steps, and each figure is the median ratio of their wall times. One
model keeps the device busy. The other's kernels are so small that the device waits for the host,
where every hook and timing event adds to the step. Each is sized to a step of about 30 ms.
"""

import multiprocessing
import sys
from functools import partial
from statistics import geometric_mean, median

import torch

from benchmarks import models, pairs
from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings

_TRIAL_LAYERS = 8
# A name, and a layer's width and tokens.
_MODELS = (("bound by the device", 1024, 512), ("bound by the host", 64, 16))


def layers_for_a_step(width: int, tokens: int) -> int:
    step = models.transformer_on_gpu(_TRIAL_LAYERS, width, tokens)
    trial_s = median(pairs.seconds_of(step) for _ in range(25))
    return round(_TRIAL_LAYERS * pairs.STEP_S / trial_s)


def ratio_of(times: list[tuple[float, float]]) -> float:
    return median(ours / plain for ours, plain in times)


def measure_model(name: str, pipes: list, steps: int):
    # One process may be the faster for good, so each takes both parts.
    there, back = (pairs.take_turns(*p, pairs.QUIET_STEP, steps) for p in (pipes, pipes[::-1]))
    step_ms = median(plain for _, plain in there + back) * 1e3
    cost = geometric_mean([ratio_of(there), ratio_of(back)])
    yield Result(f"{name}: a step with no window", cost * step_ms, step_ms, "ms", at_most=1.005)
    # From step 0, the first window is over before the steps that count begin.
    pairs.take_turns(*pipes, 0, 0)
    after = ratio_of(pairs.take_turns(*pipes, pairs.QUIET_STEP, steps)) / ratio_of(there) * cost
    yield Result(f"{name}: the same after a window", after * step_ms, step_ms, "ms")


def measure(steps: int = 400):
    with surroundings():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            layers = pool.starmap(layers_for_a_step, [size for _, *size in _MODELS])
        for (name, *size), depth in zip(_MODELS, layers, strict=True):
            with pairs.two_jobs(partial(models.transformer_on_gpu, depth, *size)) as pipes:
                yield from measure_model(name, pipes, steps)


if __name__ == "__main__":
    if torch.cuda.is_available():
        sys.exit(show(measure(*map(int, sys.argv[1:]))))
    print("gpu: skipped, as there is no CUDA device")
