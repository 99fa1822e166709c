"""JAX's device-memory profile, which also becomes an event of the step."""

import os

import jax

from otelprof._core.guard import guard, warn_once
from otelprof._core.model import MEMORY_PROFILE_EVENT
from otelprof._record.current import current
from otelprof._record.tables import lane_number
from otelprof._spool.records import Event
from otelprof._spool.writer import MAX_NOTE_BYTES

_take_profile = jax.profiler.device_memory_profile
_MAX_BYTES = MAX_NOTE_BYTES - 1024


def device_memory_profile(backend: str | None = None) -> bytes:
    """`jax.profiler.device_memory_profile`. Its step ships, with bytes by device and by site."""
    data: bytes = _take_profile(backend)
    if (journal := current.journal) is not None:
        with guard("recording a device-memory profile"):
            event = Event(MEMORY_PROFILE_EVENT, lane_number(), reason="capture")
            if len(data) <= _MAX_BYTES:
                event.memory_profile = data
            else:
                warn_once(
                    "memory-profile",
                    f"a device-memory profile is over {_MAX_BYTES:,} bytes, so its event has no "
                    "figures. Save it, and give the file to `otelprof send`",
                )
            journal.note(event)
    return data


def save_device_memory_profile(
    filename: str | os.PathLike[str], backend: str | None = None
) -> None:
    """`jax.profiler.save_device_memory_profile`, with the same event."""
    data = device_memory_profile(backend)
    with open(filename, "wb") as file:
        file.write(data)
