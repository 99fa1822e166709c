"""A long recurrence, whose backward pass cannot be interrupted, runs on a thread."""

import resource
import threading

import torch
from tiny import Training


def train():
    training = Training(torch.nn.Linear(4, 4))
    training.run(steps=5)
    before_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    for length in (8_000, 30_000):
        state = torch.ones(2, 4)
        for _ in range(length):
            state = training.model(state).tanh()
        state.sum().backward()
        training.optimizer.step()
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) - before_mb < 1000)


threading.Thread(target=train).start()
