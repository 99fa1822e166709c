"""No tensor lives longer than it would, and the generators of random numbers are left alone."""

import gc
import random
import weakref

import numpy
import torch
from tiny import Training

gc.disable()
random.seed(0)
numpy.random.seed(0)
training = Training()


def look():
    batch = next(iter(torch.utils.data.DataLoader(torch.randn(4, 4), 2, shuffle=True)))
    alive = weakref.ref(batch)
    training.backward(batch)
    del batch
    return alive(), random.random(), numpy.random.rand()


training.run(look)
