"""The job takes profiles of its own, of each kind, in the middle of ours."""

import cProfile

import torch
from tiny import Training

training = Training()


def profiled():
    with torch.profiler.profile(record_shapes=True) as prof:
        training.backward()
    with torch.autograd.profiler.profile() as older, cProfile.Profile():
        training.backward()
    counts = (prof.events(), older.function_events)
    return [sum(event.name == "aten::linear" for event in events) for events in counts]


training.run(profiled)
