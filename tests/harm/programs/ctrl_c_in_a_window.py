"""Ctrl-C comes in a backward pass, and nothing catches it."""

import signal

from tiny import Training

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in the background.
training = Training()
training.run(steps=5)
training.model[0].weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
training.step()
