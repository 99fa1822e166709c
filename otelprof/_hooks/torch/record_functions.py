"""Records torch's `record_function` ranges in every step, and not only in windows."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from otelprof._core.guard import guard
from otelprof._hooks.patching import Patches
from otelprof._record.compiling import compiling
from otelprof._record.current import current
from otelprof._record.ranges import Range

_RANGE = "_otelprof_range"
_MAX_IN_WINDOW = 10_000

_users: list[object] = []
_patches = Patches()
# torch's handles of the open ranges that began while one of our windows was prepared.
_in_window: dict[int, Any] | None = None


@functools.lru_cache(maxsize=4096)
def _range_of(name: str) -> Range | None:
    # A profiler of the job's own marks its steps this way.
    return None if name.startswith("ProfilerStep#") else Range(name, passed=False)


def _patch(patches: Patches) -> None:
    # TorchScript compiles this class from the originals' source, with the wrappers' globals.
    def wrap_enter(enter: Any) -> Any:
        def enter_and_record(self: Any) -> Any:
            outcome = enter(self)
            if not compiling() and patches.active and current.journal is not None:
                with guard("recording a record_function range"):
                    if _in_window is not None and len(_in_window) < _MAX_IN_WINDOW:
                        _in_window[id(self)] = self.record
                    if opened := _range_of(self.name):
                        vars(self)[_RANGE] = opened
                        opened.__enter__()
            return outcome

        return enter_and_record

    def wrap_exit(leave: Any) -> Any:
        def record_and_leave(self: Any, *exception: Any) -> Any:
            if not compiling() and patches.active:
                with guard("recording a record_function range"):
                    if _in_window is not None:
                        _in_window.pop(id(self), None)
                    if opened := vars(self).pop(_RANGE, None):
                        opened.__exit__(*exception)
            return leave(self, *exception)

        return record_and_leave

    patches.wrap(torch.autograd.profiler.record_function, "__enter__", wrap_enter)
    patches.wrap(torch.autograd.profiler.record_function, "__exit__", wrap_exit)


def install() -> Callable[[], None]:
    """Returns the undo. Any number of users share one set of patches."""
    global _patches
    if not _users:
        _patches = Patches()
        _patch(_patches)
    _users.append(user := object())

    def undo() -> None:
        _users.remove(user)
        if not _users:
            _patches.undo()

    return undo


def window_opened() -> None:
    global _in_window
    _in_window = {}


def window_closing() -> Callable[[], None]:
    """Returns what ends torch's copy of each open range, on the window's thread.

    Ended in a later window, it would write to freed memory. The job's own exit then finds it
    ended, and does nothing.
    """
    global _in_window
    handles, _in_window = _in_window or {}, None

    def end_all() -> None:
        for handle in reversed(list(handles.values())):
            # The job's own modes must not see these calls.
            with (
                guard("ending a record_function range"),
                torch._C.DisableTorchFunction(),
                torch._C._DisableTorchDispatch(),
            ):
                torch.ops.profiler._record_function_exit._RecordFunction(handle)

    return end_all


def _forget_window() -> None:
    global _in_window
    _in_window = None


os.register_at_fork(after_in_child=_forget_window)
