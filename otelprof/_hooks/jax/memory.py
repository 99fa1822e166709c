"""JAX's device-memory profile, which also becomes an event of the step."""

import os

import jax

from otelprof._core.guard import guard
from otelprof._read.pprof import EVENT, memory_profile_attributes
from otelprof._record.annotations import record_event
from otelprof._record.current import current

_take_profile = jax.profiler.device_memory_profile


def device_memory_profile(backend: str | None = None) -> bytes:
    """`jax.profiler.device_memory_profile`. Its step ships, with bytes by device and by site."""
    data: bytes = _take_profile(backend)
    if current.journal is not None:
        with guard("reading a device-memory profile"):
            record_event(EVENT, memory_profile_attributes(data), reason="capture")
    return data


def save_device_memory_profile(
    filename: str | os.PathLike[str], backend: str | None = None
) -> None:
    """`jax.profiler.save_device_memory_profile`, with the same event."""
    data = device_memory_profile(backend)
    with open(filename, "wb") as file:
        file.write(data)
