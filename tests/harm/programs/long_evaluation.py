"""Evaluations of many small calls, with modules and without, stay within the job's memory."""

import resource

import torch
from tiny import Training

training = Training()
training.run(steps=5)
before_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
with torch.no_grad():
    x = torch.ones(2, 4)
    for _ in range(20_000):
        training.model(x)
training.step()
for _ in range(200_000):
    x = x * 1.0
training.run(steps=2)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) - before_mb < 1000)
