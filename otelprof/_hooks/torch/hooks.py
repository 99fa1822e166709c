"""Times a torch job's phases, with no annotation in its code."""

from collections.abc import Callable

from otelprof._core.guard import guard
from otelprof._hooks.patching import Patches
from otelprof._hooks.torch.phases import (
    backward,
    checkpoint,
    collectives,
    compilation,
    data,
    device,
    forward,
    optimizer,
    sharding,
)

# `device` is last, so that at a step's end it sees what the others close.
_PARTS = (
    data,
    forward,
    backward,
    optimizer,
    collectives,
    sharding,
    compilation,
    checkpoint,
    device,
)


def install() -> Callable[[], None]:
    patches = Patches()
    for part in _PARTS:
        # Each leans on torch's insides. One that no longer fits must not cost us the rest.
        with guard(f"installing {part.__name__}"):
            part.install(patches)
    return patches.undo
