"""Real four-rank DDP jobs with one fault each: `python -m benchmarks.faulty_job`.

It reads a case from each line of its input, and forks the ranks, so that torch loads only once.
The model is small, and sleeps in proportion to its input as a host does that waits for a device:
ranks that really computed would compete for a small machine's cores.
"""

import gc
import json
import os
import signal
import sys
import tempfile
import time
import traceback

import torch
import torch._dynamo  # An optimizer would load it in every rank.
import torch.distributed as dist

import otelprof

RANKS, STEPS, FAULT_STEP = 4, 30, 12

_LENGTH, _FORWARD_S, _BACKWARD_S = 100, 0.03, 0.06
STEP_S = _FORWARD_S + _BACKWARD_S + 0.01


class Device(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, extra_forward_s, extra_backward_s):
        ctx.backward_s = _BACKWARD_S * x.shape[1] / _LENGTH + extra_backward_s
        time.sleep(_FORWARD_S * x.shape[1] / _LENGTH + extra_forward_s)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.backward_s)
        return gradient, None, None


class Model(torch.nn.Linear):
    def forward(self, x, *extra_s):
        return Device.apply(super().forward(x), *extra_s)


def garbage_for(seconds: float) -> list:
    """A heap that takes about this long to collect."""
    gc.freeze()
    heap = [[] for _ in range(100_000)]
    for _ in range(3):
        began = time.process_time()
        gc.collect()
        wanted = int(len(heap) * seconds / (time.process_time() - began))
        heap = [[] for _ in range(wanted)]
    return heap


def train(rank: int, store: str, case: dict) -> None:
    fault = case["fault"] if rank == case["rank"] else None
    extra_s = case["slowdown"] * STEP_S
    heap = garbage_for(extra_s) if fault == "gc" else None
    length = _LENGTH * (1 + (fault == "inputs") * extra_s / (_FORWARD_S + _BACKWARD_S))

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            time.sleep(0.002 + extra_s * (fault == "loader"))
            return torch.randn(round(length), 16)

    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    model = torch.nn.parallel.DistributedDataParallel(Model(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with otelprof.profile(run_id=case["run_id"], stall_timeout_s=case["timeout_s"]) as prof:
        time.sleep(1.5)  # While the shippers start.
        for step, batch in enumerate(torch.utils.data.DataLoader(Data())):
            loss = model(
                batch, extra_s * (fault == "forward"), extra_s * (fault == "backward")
            ).sum()
            if heap:
                gc.collect()
            if fault == "kill" and step == FAULT_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            if case["fault"] == "skip":
                if fault and step == FAULT_STEP:
                    time.sleep(case["timeout_s"] + 6)
                    os._exit(0)
                dist.all_reduce(loss.detach())
            prof.step()


def run(case: dict) -> None:
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in range(RANKS):
            if (child := os.fork()) == 0:
                try:
                    train(rank, f"{folder}/store", case)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    for line in sys.stdin:
        run(json.loads(line))
        print("ended", flush=True)
