"""Work of a known length on a real CUDA device."""

import functools

import torch

from tests.support.simulated import MS


@functools.cache
def _cycles_per_ms():
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000_000)  # The clock speeds up under load.
    begin.record()
    torch.cuda._sleep(100_000_000)
    end.record()
    end.synchronize()
    return 100_000_000 / begin.elapsed_time(end)


def keep_busy(milliseconds):
    """Launches one kernel. Only the first call waits for the device."""
    torch.cuda._sleep(int(milliseconds * _cycles_per_ms()))


class _Busy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms):
        ctx.backward_ms = backward_ms
        keep_busy(forward_ms)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        keep_busy(ctx.backward_ms)
        return gradient, None, None


class BusyModel(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8, device="cuda")
        # The first launch of each kernel loads it, which waits for the device.
        self(torch.ones(8, device="cuda"), 0, 0).sum().backward()
        self(torch.ones(8, device="cuda"), 0, 0).sum().backward()
        torch.cuda.synchronize()

    def forward(self, x, forward_ms, backward_ms):
        return _Busy.apply(super().forward(x), forward_ms, backward_ms)


def device_ms(step, phase):
    nanoseconds = step.attributes.get(f"otelprof.phase.{phase}.device_ns")
    return None if nanoseconds is None else nanoseconds / MS
