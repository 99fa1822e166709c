"""Steps end under autocast and a gradient scaler, beside inference mode."""

import torch
from tiny import Training

training = Training(optimizer=torch.optim.AdamW)
scaler = torch.amp.GradScaler("cpu")
with torch.autocast("cpu", torch.bfloat16), torch.device("cpu"):
    for step in range(10):
        training.optimizer.zero_grad()
        loss = training.model(torch.randn(2, 4)).sum() * (float("inf") if step == 5 else 1)
        scaler.scale(loss).backward()
        scaler.step(training.optimizer)
        scaler.update()
        with torch.inference_mode():
            print(training.model(torch.ones(4)).item(), scaler.get_scale())
