"""Carries `otelprof run` into the workers of `torch.multiprocessing.spawn`."""

from typing import Any

from otelprof._hooks import loop
from otelprof._hooks.patching import Patch


def follow_workers(start_processes: Any, patch: Patch) -> Any:
    def start_profiled(fn: Any, *args: Any, **kwargs: Any) -> Any:
        return start_processes(loop.listener.in_worker(fn), *args, **kwargs)

    return start_profiled
