"""A forked pool evaluates the model, and a command is run."""

import multiprocessing
import subprocess

import torch
from tiny import Training

training = Training()


def evaluate(scale):
    return round(training.model(torch.ones(4) * scale).item(), 5)


def in_processes():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        results = pool.map(evaluate, range(3))
    open_files = subprocess.run(["ls", "/proc/self/fd"], capture_output=True, text=True).stdout
    return results, open_files.split(), multiprocessing.active_children()


training.run(in_processes)
