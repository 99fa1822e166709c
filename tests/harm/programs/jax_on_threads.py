"""JAX's steps move from thread to thread."""

import threading

import jax


def train(first):
    for step in range(first, first + 3):
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            print(step, jax.numpy.ones(3).sum() * step)


for first in (0, 3, 6):
    thread = threading.Thread(target=train, args=(first,))
    thread.start()
    thread.join()
