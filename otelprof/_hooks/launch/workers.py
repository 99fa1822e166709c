"""Carries `otelprof run` into the workers of `torch.multiprocessing.spawn`."""

import sys
from collections.abc import Callable
from typing import Any

from otelprof._hooks.patching import Patches


def follow_workers(wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
    """Have each worker run `wrap(its function)`, which must be picklable."""

    def wrapper_of(start_processes: Any) -> Any:
        def start_profiled(fn: Any, *args: Any, **kwargs: Any) -> Any:
            return start_processes(wrap(fn), *args, **kwargs)

        return start_profiled

    # `spawn` calls the first of these, and scripts may call the second.
    for name in ("torch.multiprocessing.spawn", "torch.multiprocessing"):
        Patches().wrap(sys.modules[name], "start_processes", wrapper_of)
