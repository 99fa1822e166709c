"""Carries `otelprof run` into the workers of `torch.multiprocessing.spawn`."""

from collections.abc import Callable
from typing import Any

from otelprof._hooks.patching import Patch

# Gives what a new worker runs in place of its function. The result must be picklable.
wrap: Callable[[Callable[..., object]], Callable[..., object]] = lambda function: function  # noqa: E731


def follow_workers(start_processes: Any, patch: Patch) -> Any:
    def start_profiled(fn: Any, *args: Any, **kwargs: Any) -> Any:
        return start_processes(wrap(fn), *args, **kwargs)

    return start_profiled
