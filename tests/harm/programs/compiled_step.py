"""The whole step is compiled, with its optimizer."""

import torch
from tiny import Training

training = Training(optimizer=torch.optim.Adam)


@torch.compile(backend="aot_eager")
def step(batch):
    loss = training.model(batch).square().mean()
    loss.backward()
    training.optimizer.step()
    training.optimizer.zero_grad()
    return loss.detach()


print([round(step(torch.ones(2, 4)).item(), 5) for _ in range(10)])
