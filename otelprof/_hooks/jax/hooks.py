"""What is recorded in every step of a JAX job: compilation, and the devices' memory."""

import time
from collections.abc import Callable

from otelprof._hooks.jax import backend
from otelprof._hooks.jax.compiles import Compiles
from otelprof._hooks.patching import Patches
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


def install() -> Callable[[], None]:
    patches = Patches()
    patches.on_undo(before_step_ends(_Memory().sample))
    Compiles(patches).listen()
    return patches.undo
