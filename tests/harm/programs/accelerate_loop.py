"""Accelerate accumulates gradients, with a scheduler."""

import torch
from accelerate import Accelerator
from tiny import Training

accelerator, training = Accelerator(cpu=True, gradient_accumulation_steps=2), Training()
loader = torch.utils.data.DataLoader(torch.randn(40, 4), 2, shuffle=True)
schedule = torch.optim.lr_scheduler.StepLR(training.optimizer, 3)
model, optimizer, loader, schedule = accelerator.prepare(
    training.model, training.optimizer, loader, schedule
)
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(loss := model(batch).square().mean())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(loss.item())
