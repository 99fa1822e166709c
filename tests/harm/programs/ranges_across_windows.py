"""Ranges stay open over many windows, in generators too, and end out of order."""

import nvtx
import torch
from tiny import Training


def batches():
    with torch.profiler.record_function("epoch"), nvtx.annotate("epoch"):
        for _ in range(3):
            yield torch.ones(2, 4)


training, left = Training(), []
for _ in range(40):
    left.append(source := batches())
    loss = [training.step(next(source)) for _ in range(3)]
    if len(left) == 3:
        left.pop(0).close()
print(loss)
