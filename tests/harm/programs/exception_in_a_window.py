"""An uncaught exception with a cause: the traceback is the script's own."""

import torch
from tiny import Training

training = Training()
training.run(steps=5)
try:
    with torch.profiler.record_function("wrong size"):
        training.step(torch.ones(3))
except RuntimeError as error:
    raise ValueError("bad batch") from error
