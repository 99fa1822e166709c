"""A small training loop for the programs in this folder. It is not one of them."""

import torch
from torch import nn

torch.manual_seed(0)
# By default step 4 warms a window up, and steps 5 and 6 are in it.
AROUND_THE_WINDOW = range(3, 9)
STEPS = 10


class Training:
    def __init__(self, model=None, optimizer=torch.optim.SGD):
        self.model = model or nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)

    def backward(self, batch=None):
        loss = self.model(torch.randn(2, 4) if batch is None else batch).square().mean()
        loss.backward()
        return round(loss.item(), 6)

    def step(self, batch=None):
        self.optimizer.zero_grad()
        loss = self.backward(batch)
        self.optimizer.step()
        return loss

    def run(self, awkward=lambda: None, steps=STEPS):
        """`awkward` is called in each step round the default window, and its result printed."""
        for step in range(steps):
            print(step, awkward() if step in AROUND_THE_WINDOW else None, self.step())
