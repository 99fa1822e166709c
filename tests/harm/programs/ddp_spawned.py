"""Two spawned ranks train with DDP, and leave collectives under way across steps."""

import tempfile

import torch
import torch.distributed as dist
from tiny import Training


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    training = Training(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)))
    total, losses = torch.ones(1), []
    for _ in range(10):
        work = dist.all_reduce(total, async_op=True)
        losses.append(training.step(torch.ones(2, 4) * rank))
        work.wait()
    if rank == 1:
        print(losses, total)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (folder,), nprocs=2)
