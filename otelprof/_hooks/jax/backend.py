"""JAX's devices, asked for only once the job itself has started the backend."""

from typing import Any

import jax
from jax._src import xla_bridge


def started() -> bool:
    # `backends_are_initialized` takes a lock that is held for as long as starting takes.
    return bool(xla_bridge._default_backend is not None)


def local_devices() -> list[Any]:
    return list(jax.local_devices()) if started() else []


def has_accelerator() -> bool:
    return any(device.platform != "cpu" for device in local_devices())


def has_gpu() -> bool:
    return any(device.platform == "gpu" for device in local_devices())


def device_name(device: Any) -> str:
    """`cpu`, `cuda:0` or `tpu:1`, numbered within the host as an XPlane's are."""
    if device.platform == "cpu":
        return "cpu"
    number = getattr(device, "local_hardware_id", None)
    platform = "cuda" if device.platform == "gpu" else device.platform
    return f"{platform}:{device.id if number is None else number}"


def default_device_name() -> str:
    """Where a compiled program runs, as far as is known: `cuda` where there are several."""
    found = {device_name(device) for device in local_devices()} or {"cpu"}
    return found.pop() if len(found) == 1 else found.pop().partition(":")[0]
