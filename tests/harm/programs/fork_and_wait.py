"""Children are forked inside an open range, train on, and are reaped with `os.wait`."""

import os
import sys

import torch
from tiny import Training

training = Training()


def fork_and_reap():
    sys.stdout.flush()
    with torch.profiler.record_function("open at the fork"):
        is_child = os.fork() == 0
    if is_child:
        print("child", [training.step() for _ in range(3)], torch.autograd._profiler_enabled())
        sys.exit(4)
    codes = []
    try:
        while True:
            codes.append(os.waitstatus_to_exitcode(os.wait()[1]))
    except ChildProcessError:
        return codes


training.run(fork_and_reap)
