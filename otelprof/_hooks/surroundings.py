"""Finds the frameworks that the job has loaded, and attaches our hooks to them while we profile."""

import importlib
import os
import sys
from collections.abc import Callable

from otelprof._core.guard import guard
from otelprof._core.imports import libraries_first
from otelprof._record.membership import Group

# Each module's `install()` returns its undo. It is imported only if the job has loaded the trigger.
_HOOKS = (
    # (module, trigger, whether the `phases` setting governs it)
    ("otelprof._record.gc_hook", "sys", True),
    ("otelprof._hooks.nvtx.capture", "sys", False),
    ("otelprof._hooks.torch.data_parallel", "torch", False),
    ("otelprof._hooks.torch.hooks", "torch", True),
    ("otelprof._hooks.jax.hooks", "jax", True),
)
_GROUPS = (("otelprof._hooks.torch.group", "torch"), ("otelprof._hooks.jax.group", "jax"))

_owners: set[object] = set()
_installed: dict[str, Callable[[], None]] = {}


def find_group() -> Group | None:
    for module, trigger in _GROUPS:
        if sys.modules.get(trigger) is not None:
            with guard("looking for a process group"), libraries_first():
                group: Group | None = importlib.import_module(module).find_group()
                if group is not None:
                    return group
    return None


def attach(owner: object, phases: bool) -> None:
    """Install the hooks that are not yet in place. Call it again once more may be loaded."""
    _owners.add(owner)
    for module, trigger, is_phase in _HOOKS:
        wanted = (phases or not is_phase) and sys.modules.get(trigger) is not None
        if wanted and module not in _installed:
            with guard(f"installing {module}"), libraries_first():
                _installed[module] = importlib.import_module(module).install()


def detach(owner: object) -> None:
    _owners.discard(owner)
    while _installed and not _owners:
        module, undo = _installed.popitem()
        with guard(f"removing {module}"):
            undo()


os.register_at_fork(after_in_child=_owners.clear)
