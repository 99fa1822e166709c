"""A script that knows nothing of otelprof.

otelprof run examples/unmodified.py
torchrun --nproc-per-node 2 -m otelprof run examples/unmodified.py
"""

import torch
import torch.distributed as dist

model: torch.nn.Module = torch.nn.Linear(64, 1)
if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.randn(320, 64), batch_size=32):
    with torch.profiler.record_function("forward"):
        loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.is_initialized():
    dist.destroy_process_group()
