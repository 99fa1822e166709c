"""A stock torch profiler that ships its windows: `python examples/torch_handler.py`."""

import torch
from torch.profiler import profile, record_function, schedule

from otelprof.torch import otlp_trace_handler

model = torch.nn.Linear(64, 64)
plan = schedule(wait=1, warmup=1, active=2, repeat=1)
with profile(schedule=plan, on_trace_ready=otlp_trace_handler(), record_shapes=True) as prof:
    for _ in range(5):
        with record_function("forward"):
            model(torch.randn(32, 64))
        prof.step()
