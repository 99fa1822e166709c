"""Samples the memory of a JAX job's devices."""

import time
from typing import Any

from otelprof._hooks.jax import backend
from otelprof._hooks.patching import Patch
from otelprof._record.annotations import before_step_ends, record_memory

_MEMORY_EVERY_S = 1.0


class _Memory:
    def __init__(self) -> None:
        self._due = 0.0

    def sample(self) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + _MEMORY_EVERY_S
        for device in backend.local_devices():
            # The allocator's own counters, which wait for nothing. A CPU has none.
            stats = device.memory_stats() or {}
            if (used := stats.get("bytes_in_use")) is not None:
                held = stats.get("pool_bytes") or used + stats.get("bytes_reserved", 0)
                peak = stats.get("peak_bytes_in_use", used)
                record_memory(backend.device_name(device), used, held, peak)


def sample_each_step(local_devices: Any, patch: Patch) -> Any:
    patch.on_undo(before_step_ends(_Memory().sample))
    return local_devices
