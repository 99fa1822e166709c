"""torch.profiler with one import changed: `python examples/torch_profile.py`."""

import torch

import otelprof
from otelprof.torch import profile  # was: from torch.profiler import profile

model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(320, 64), batch_size=32)

plan = otelprof.schedule(wait=5, warmup=1, active=2, repeat=1)
with profile(schedule=plan, record_shapes=True) as prof:
    for batch in loader:
        with otelprof.range("forward", inputs=batch):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        prof.step()
