"""Threads that `threading` does not know, as in Qt or Ray, end in a window."""

import _thread
import time

import torch
from tiny import Training


def trial(steps, done):
    with torch.profiler.record_function("trial"):
        Training().run(steps=steps)
    done.release()


for steps in (6, 3):
    (done := _thread.allocate_lock()).acquire()
    _thread.start_new_thread(trial, (steps, done))
    done.acquire()
    time.sleep(0.2)
Training().run()
