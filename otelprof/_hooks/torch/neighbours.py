"""Keeps track of torch profilers other than ours. A process can run only one at a time."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler

from otelprof._core.guard import guard
from otelprof._core.threads import get_ident
from otelprof._hooks.patching import Patch
from otelprof._hooks.torch import kineto
from otelprof._record.profiled_thread import act_if_due

_active: "weakref.WeakSet[Any]" = weakref.WeakSet()
# While one of our windows is open: how to end it.
_give_way: list[Callable[[], None]] = []
_host_only: set[int] = set()


def another_is_running() -> bool:
    return bool(_active) or bool(torch.autograd._profiler_enabled())


def forget(abandoned: object) -> None:
    _active.discard(abandoned)


@contextlib.contextmanager
def leaving_devices_alone() -> Iterator[None]:
    """A profiler that is prepared in this block does not attach CUPTI."""
    try:
        _host_only.add(get_ident())
        yield
    finally:
        _host_only.discard(get_ident())


def claim(give_way: Callable[[], None]) -> None:
    _give_way[:] = [give_way]


def release() -> None:
    _give_way.clear()


def end_our_window() -> None:
    with guard("giving way to another profiler"):
        if _give_way:
            _give_way.pop()()
        act_if_due()  # A window that was given up on another thread still records on this one.


def prepare_second(prepare: Any, patch: Patch) -> Any:
    def prepare_after_us(self: Any, *args: Any, **kwargs: Any) -> Any:
        if get_ident() not in _host_only:
            end_our_window()
            kineto.use_devices()
        outcome = prepare(self, *args, **kwargs)
        _active.add(self)
        return outcome

    return prepare_after_us


def note_exit(leave: Any, patch: Patch) -> Any:
    def leave_and_forget(self: Any, *args: Any) -> Any:
        _active.discard(self)
        return leave(self, *args)

    return leave_and_forget


def enter_second(enter: Callable[[Any], Any], patch: Patch) -> Callable[[Any], Any]:
    """For the profilers that take torch's one place without preparing a trace."""

    def enter_after_us(self: Any) -> Any:
        if getattr(self, "enabled", True):
            end_our_window()
        return enter(self)

    return enter_after_us


def forget_in_child() -> None:
    if _give_way:
        _give_way.clear()
        _active.clear()
        profiler._run_on_profiler_stop()
