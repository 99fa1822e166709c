"""The job is pre-empted: its handler saves a checkpoint and exits."""

import io
import os
import signal
import sys

import torch
from tiny import Training

training = Training()


def save_and_exit(*_):
    torch.save(training.model.state_dict(), io.BytesIO())
    print("saved", training.step())
    sys.exit(143)


signal.signal(signal.SIGTERM, save_and_exit)
signal.signal(signal.SIGCHLD, lambda *_: print("a child ended"))
training.run(steps=5)
hook = training.model.register_forward_hook(lambda *_: hook.remove() or os.kill(os.getpid(), 15))
training.step()
