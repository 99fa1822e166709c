"""Records the job's calls to `torch.cuda.nvtx` and the `nvtx` package while a profiler runs."""

from collections.abc import Callable
from typing import Any

from otelprof._hooks.after_import import after_import
from otelprof._hooks.nvtx import stacks, started
from otelprof._hooks.nvtx.of_package import capture_package
from otelprof._hooks.nvtx.of_torch import capture_torch
from otelprof._hooks.patching import Patches
from otelprof._record.annotations import before_step_ends


def install() -> Callable[[], None]:
    patches = Patches()
    patches.on_undo(stacks.forget_captured)
    patches.on_undo(started.forget_all)
    patches.on_undo(before_step_ends(stacks.end_leaked, stacks.in_use))

    def on_torch(module: Any) -> None:
        capture_torch(module, patches)

    def on_package(module: Any) -> None:
        capture_package(module, patches)

    patches.on_undo(after_import("torch.cuda.nvtx", on_torch))
    patches.on_undo(after_import("nvtx", on_package))
    return patches.undo
