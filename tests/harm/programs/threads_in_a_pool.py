"""Trials move between the threads of pools, which stay alive, and then to the main thread."""

from concurrent.futures import ThreadPoolExecutor

import torch
from tiny import Training


def trial(steps):
    with torch.profiler.record_function("trial"):
        Training().run(steps=steps)
    torch.ones(2) + 1


pools = [ThreadPoolExecutor(1) for _ in range(2)]
for number, steps in enumerate((6, 1, 1, 3, 2)):
    pools[number % 2].submit(trial, steps).result()
trial(3)
