"""A timer's handler raises at any point of a step, each time with another type."""

import random
import signal

import torch
from tiny import Training

KINDS = [ValueError, TimeoutError, KeyError, RuntimeError, TypeError, KeyboardInterrupt]
training, chance, raised, caught = Training(), random.Random(0), [], []


def handler(*_):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raised.append(chance.choice(KINDS)("timeout"))
    raise raised[-1]


training.step()
for _ in range(300):
    signal.signal(signal.SIGALRM, handler)
    before = len(raised)
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 3e-3))
        while len(raised) == before:
            training.model(torch.ones(4)).sum().backward()
            training.optimizer.step()
    except tuple(KINDS) as error:
        caught.append(error)
        torch.set_grad_enabled(True)
# torch itself loses one now and then, in a finalizer or a failed look-up.
print(len(caught) > 0.97 * len(raised))
