"""Finds a torch script's steps from its optimizers."""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from otelprof._core.frames import uncounted
from otelprof._core.guard import guard
from otelprof._core.threads import is_main_thread
from otelprof._hooks import inventory, loop
from otelprof._hooks.lifetimes import STEP_IN_BACKWARD
from otelprof._hooks.patching import Patch
from otelprof._hooks.torch import graphs
from otelprof._hooks.torch.rounds import Rounds
from otelprof._hooks.torch.uncompiled import see_through
from otelprof._record.compiling import compiling, outside_graph
from otelprof._record.tables import thread_lane

_WAITING = ("threading", "queue", "selectors", "concurrent.futures.thread", "multiprocessing.pool")
_LOADERS = "torch.utils.data"


def _key_of(optimizer: Any) -> int:
    """An optimizer is known by its first parameter, so a wrapper or a successor is the same one."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            return id(parameter)
    return id(optimizer)


class _Nesting(threading.local):
    depth = 0


class StepFinder:
    """Tells the loop's listener when an optimizer is made, and when a step has ended.

    We wrap `step` instead of using torch's hooks, which run inside its `record_function`, run
    again for each inner optimizer, and do not run for a step that a `GradScaler` skips.
    """

    def __init__(self) -> None:
        self._keys: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._rounds = Rounds(lambda: set(self._keys.values()))
        self._thread = 0
        self._inside = _Nesting()
        self._stepped_in_backward = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A script's optimizer class is pickled by value, with our wrapper of its `step`.
        return type(None), ()

    # These are attributes, since a wrapper that is pickled would take its globals along.
    _compiling = staticmethod(compiling)

    @staticmethod
    def _call(function: Callable[..., None], *args: Any) -> None:
        if compiling():
            outside_graph(function, *args)
        else:
            function(*args)

    def around_step_hook(self, hook_step: Any, patch: Patch) -> Any:
        """torch passes each optimizer class's `step` through this, and keeps the result."""
        return staticmethod(lambda step: self._around(hook_step(step)))

    def around_scaler(self, step: Any, patch: Patch) -> Any:
        return self._around(step, optimizer_at=1)

    def around_replay(self, replay: Any, patch: Patch) -> Any:
        @see_through
        def replay_and_tell(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            outcome = replay(graph, *args, **kwargs)
            if keys := graphs.steps_in.get(graph):
                self._replayed(keys)
            return outcome

        return replay_and_tell

    def around_init(self, init: Any, patch: Patch) -> Any:
        def init_and_tell(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self._call(self._made, optimizer)

        return init_and_tell

    def _around(self, step: Any, optimizer_at: int = 0) -> Any:
        def step_and_tell(*args: Any, **kwargs: Any) -> Any:
            if self is None:  # This is a pickled copy.
                return step(*args, **kwargs)
            optimizer = args[optimizer_at] if len(args) > optimizer_at else kwargs.get("optimizer")
            depth = None if self._compiling() else self._inside.depth
            try:
                self._call(self._enter, optimizer)
                outcome = step(*args, **kwargs)
                self._call(self._leave, optimizer)
            finally:
                if depth is not None:
                    self._inside.depth = depth
            return outcome

        # torch.compile limits recompilation by code object, so wrappers must not share one.
        step_and_tell.__code__ = step_and_tell.__code__.replace()
        return functools.wraps(step)(uncounted(step_and_tell))

    def _made(self, optimizer: Any) -> None:
        with guard("noticing an optimizer"):
            self._keys[optimizer] = _key_of(optimizer)
            if is_main_thread():
                loop.listener.on_optimizer()

    def _enter(self, optimizer: Any) -> None:
        depth = self._inside.depth
        self._inside.depth = depth + 1
        with guard("finding steps"):
            if not depth and self._counts() and self._rounds.ends_before(_key_of(optimizer)):
                loop.listener.on_optimizer_step()

    def _leave(self, optimizer: Any) -> None:
        self._inside.depth = depth = max(self._inside.depth - 1, 0)
        if depth:
            return
        with guard("finding steps"):
            if graphs.capturing is not None:
                graphs.capturing.append(_key_of(optimizer))
            elif _in_backward():
                self._end_after_backward()
            elif self._counts() and self._rounds.ends_after(_key_of(optimizer)):
                loop.listener.on_optimizer_step()

    def _replayed(self, keys: list[int]) -> None:
        with guard("finding steps"):
            for key in keys if self._counts() else ():
                if self._rounds.ends_before(key):
                    loop.listener.on_optimizer_step()
                if self._rounds.ends_after(key):
                    loop.listener.on_optimizer_step()

    def _counts(self) -> bool:
        """Steps are those of one thread at a time. Another takes over once that one is done."""
        if _in_backward() or graphs.capturing is not None:
            return False
        if self._thread != thread_lane.ident and _is_done(self._thread):
            self._thread = thread_lane.ident
        return self._thread == thread_lane.ident

    def _end_after_backward(self) -> None:
        """Optimizers that run in gradient hooks end their step when `backward` returns."""
        self._stepped_in_backward = True
        if not STEP_IN_BACKWARD.holders:
            inventory.hold(self, STEP_IN_BACKWARD)

    def around_backward(self, backward: Any, patch: Patch) -> Any:
        def backward_and_tell(*args: Any, **kwargs: Any) -> Any:
            self._call(self._end_if_stepped)  # The first such pass had begun before we followed it.
            outcome = backward(*args, **kwargs)
            self._call(self._end_if_stepped)
            return outcome

        return backward_and_tell

    def _end_if_stepped(self) -> None:
        with guard("finding steps"):
            if self._stepped_in_backward and self._counts():
                self._stepped_in_backward = False
                loop.listener.on_optimizer_step()


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _is_done(thread: int) -> bool:
    """It has ended, or it waits for another thread or for its pool's next task."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return True
    modules = [str(caller.f_globals.get("__name__")) for caller, _ in traceback.walk_stack(frame)]
    return modules[0] in _WAITING and not any(name.startswith(_LOADERS) for name in modules)


finder = StepFinder()
