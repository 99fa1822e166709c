"""Recomputation, a custom function and a second derivative."""

import torch
from tiny import Training
from torch.utils.checkpoint import checkpoint

training = Training()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def recompute():
    x = torch.ones(2, 4, requires_grad=True)
    for reentrant in (True, False):
        Double.apply(checkpoint(training.model, x, use_reentrant=reentrant)).sum().backward()
    (slope,) = torch.autograd.grad(training.model(x).square().sum(), x, create_graph=True)
    slope.sum().backward()
    return x.grad.sum()


training.run(recompute)
