"""Ctrl-C comes in a backward pass, and nothing catches it."""

import signal

from tiny import Training

training = Training()
training.run(steps=5)
training.model[0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
training.step()
