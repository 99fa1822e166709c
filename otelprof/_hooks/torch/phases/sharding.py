"""Where FSDP makes the compute stream wait for its collectives, which run on side streams.

The host does not wait there, so these count on the device's clock alone. The collectives
themselves are timed on the host like any others.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from otelprof._hooks.patching import Patch
from otelprof._hooks.torch.phases.device import clock
from otelprof._hooks.torch.uncompiled import see_through
from otelprof._record.current import current


def time_wait(function: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @see_through
    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (current.timed_devices and clock.enter("collective", True)):
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            clock.leave()

    return timed
