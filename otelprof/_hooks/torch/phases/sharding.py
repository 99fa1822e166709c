"""Where FSDP makes the compute stream wait for its collectives, which run on side streams.

The host does not wait there, so these count on the device's clock alone. The collectives
themselves are timed on the host like any others.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from otelprof._hooks.patching import Patches
from otelprof._hooks.torch.phases.device import clock
from otelprof._hooks.torch.uncompiled import see_through

# (module, class or None, function)
WAITS = (
    ("torch.distributed.fsdp._runtime_utils", None, "_pre_forward_unshard"),
    ("torch.distributed.fsdp._runtime_utils", None, "_pre_backward_hook"),
    ("torch.distributed.fsdp._runtime_utils", None, "_post_backward_final_callback"),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup", "wait_for_unshard"),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup", "post_backward"),
    (
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        "FSDPState",
        "_root_post_backward_final_callback",
    ),
)


def _timed(function: Callable[..., Any]) -> Callable[..., Any]:
    @see_through
    def timed(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (clock.running and clock.enter("collective", True)):
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            clock.leave()

    return timed


def _patch(patches: Patches, kind: str | None, function: str, module: ModuleType) -> None:
    patches.wrap(getattr(module, kind, None) if kind else module, function, _timed)


def install(patches: Patches) -> None:
    for module, kind, function in WAITS:
        patches.when_imported(module, functools.partial(_patch, patches, kind, function))
