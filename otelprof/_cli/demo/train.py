"""One rank of the demo: a small transformer learns to count, under DDP on the CPU."""

import itertools
import os
import random
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import otelprof
import otelprof.torch
from otelprof._cli.demo.job import ACTIVE_STEPS, SLOW_RANK, WAIT_STEPS

_VOCABULARY, _WIDTH, _LENGTH, _BATCH = 256, 128, 64, 8
_STEPS = WAIT_STEPS + 1 + ACTIVE_STEPS
_FIRST_SLOW_STEP = WAIT_STEPS + 1 + ACTIVE_STEPS // 4


class Counting(Dataset):  # type: ignore[misc]
    """Runs of consecutive numbers. Reading one takes about `delay_s`, like a cold disk."""

    def __init__(self, rank: int) -> None:
        self.delay_s = 0.0
        self._random = random.Random(rank)

    def __len__(self) -> int:
        return _STEPS * _BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.delay_s:
            time.sleep(self.delay_s * self._random.uniform(0.2, 1.8))
        first = self._random.randrange(_VOCABULARY)
        return torch.arange(first, first + _LENGTH + 1) % _VOCABULARY


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(_WIDTH, _VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(_LENGTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens), self.mask, is_causal=True))


def train(rank: int) -> list[float]:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Transformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    data = Counting(rank)
    losses, times = [], [time.perf_counter()]

    plan = otelprof.schedule(wait=WAIT_STEPS, warmup=1, active=ACTIVE_STEPS, repeat=1)
    with otelprof.torch.profile(schedule=plan, record_shapes=True) as profiler:
        for step, batch in enumerate(DataLoader(data, batch_size=_BATCH), 1):
            logits = model(batch[:, :-1])
            loss = nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            times.append(time.perf_counter())
            if rank == SLOW_RANK and step == _FIRST_SLOW_STEP:
                # In proportion to the machine's pace, so that the fault shows on any.
                pace_s = statistics.median(b - a for a, b in itertools.pairwise(times))
                data.delay_s = max(pace_s, 0.02) / _BATCH
            profiler.step(tokens=_BATCH * _LENGTH)
    return losses


def main(store: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    try:
        losses = train(rank)
    finally:
        dist.destroy_process_group()
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps.")


if __name__ == "__main__":
    main(sys.argv[1])
