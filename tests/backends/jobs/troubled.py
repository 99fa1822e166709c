"""DDP in which rank 1 has a slow loader, and then does all else that the alerts look for."""

import os
import sys
import time

import torch
import torch.distributed as dist

import otelprof.torch
from otelprof._record.annotations import annotate_step, record_event

dist.init_process_group("gloo")
rank = dist.get_rank()


class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.1 * rank)
            yield torch.ones(4, 8)


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
plan = otelprof.schedule(wait=3, warmup=1, active=2, repeat=1)
with otelprof.torch.profile(schedule=plan, stall_timeout_s=3) as prof:
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(), batch_size=None)):
        with otelprof.range("train"):
            model(batch).sum().backward()
            optimizer.step()
        if step == 40:
            # What JAX's front end would record, without the cost of loading it here.
            annotate_step((("otelprof.compile.count", 1),), add=True)
            record_event("debug_print", reason="non_finite")
        prof.step(tokens=32)
        if step == 80:
            break
    with otelprof.range("hang"):
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.1)
dist.destroy_process_group()
