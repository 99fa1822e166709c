"""Keeps track of torch profilers other than ours. A process can run only one at a time."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy

from otelprof._guard import guard
from otelprof._patching import Patches

_Profiler = profiler.profile

_active: "weakref.WeakSet[Any]" = weakref.WeakSet()
# While one of our windows is open: how to end it.
_give_way: list[Callable[[], None]] = []


def another_is_running() -> bool:
    return bool(_active) or bool(torch.autograd._profiler_enabled())


def claim(give_way: Callable[[], None]) -> None:
    _give_way[:] = [give_way]


def release() -> None:
    _give_way.clear()


def end_our_window() -> None:
    if _give_way:
        with guard("giving way to another profiler"):
            _give_way.pop()()


@functools.cache
def watch_for_others() -> None:
    prepare, leave = _Profiler._prepare_trace, _Profiler.__exit__

    @functools.wraps(prepare)
    def prepare_after_us(self: Any, *args: Any, **kwargs: Any) -> Any:
        end_our_window()
        outcome = prepare(self, *args, **kwargs)
        _active.add(self)
        return outcome

    @functools.wraps(leave)
    def leave_and_forget(self: Any, *args: Any) -> Any:
        _active.discard(self)
        return leave(self, *args)

    _Profiler._prepare_trace, _Profiler.__exit__ = prepare_after_us, leave_and_forget
    # These take torch's one profiler without preparing a trace.
    for kind in (profiler.emit_nvtx, profiler.emit_itt, profiler_legacy.profile):
        Patches().wrap(kind, "__enter__", _after_us)


def _after_us(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def enter_after_us(self: Any) -> Any:
        if getattr(self, "enabled", True):
            end_our_window()
        return enter(self)

    return enter_after_us
