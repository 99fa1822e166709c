"""DDP with a repeating schedule. It saves torch's own file of each window, to compare with."""

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist

import otelprof.torch

dist.init_process_group("gloo")
rank = dist.get_rank()


def train(profiler):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    with profiler as prof:
        for step in range(10):
            # Each step has its own length, so an operator shows which step it is from.
            batch = torch.randn(3, 100 + step, 16) + rank
            with otelprof.range("forward", inputs=batch):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if prof:
                prof.step()
    return losses


profiler = otelprof.torch.profile(
    schedule=otelprof.schedule(wait=2, warmup=1, active=2),
    record_shapes=True,
    on_trace_ready=otelprof.torch.tensorboard_trace_handler(f"board/{rank}"),
)
assert train(profiler) == train(nullcontext())
assert "grpc" not in sys.modules
dist.destroy_process_group()
