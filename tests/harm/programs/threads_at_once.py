"""Trials run side by side."""

from concurrent.futures import ThreadPoolExecutor

import torch
from tiny import Training


def trial(training):
    return [training.step(torch.ones(2, 4)) for _ in range(40)][-1]


with ThreadPoolExecutor(3) as pool:
    print(list(pool.map(trial, [Training() for _ in range(6)])))
