"""Finds the step that dispatched the program whose callback is running.

A program with callbacks is always dispatched from Python. Its runs on one device keep their order,
so a callback comes from the first that has not ended. A result tells that exactly. Where all are
donated, only the run's token is left, which can be waited for but not asked.
"""

import functools
import threading
from _queue import SimpleQueue
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jax._src.array import ArrayImpl
from jax._src.dispatch import runtime_tokens

from otelprof._core.guard import guard
from otelprof._core.threads import start_hidden
from otelprof._hooks.jax.probes import Call, like_a_loss
from otelprof._hooks.patching import Patch
from otelprof._record.current import current

# The first and the last that it may be.
Steps = tuple[int, int]


class _Thread(threading.local):
    dispatching: Steps | None = None


_thread = _Thread()
# The runs that may not have ended, oldest first, with their programs' ids if those have one device.
_runs: dict[Call, tuple[int | None, Steps]] = {}


def _host_steps() -> Steps | None:
    """Work between two steps is given as both."""
    if (session := current.session) is None:
        return None
    number = session.step_num
    if session.in_step:
        return number, number
    last = number if session.numbers_own_steps else number - 1
    return max(last, 0), last + 1


def place_callback(may_be_eager: bool) -> tuple[int | None, Steps | None]:
    """The step for its event, unless that goes where the host is, and the range if in doubt."""
    steps = _thread.dispatching or (None if may_be_eager else _steps_of_runs())
    if steps is None:
        return None, None
    return None if steps == _host_steps() else steps[0], steps if steps[0] < steps[1] else None


def _steps_of_runs() -> Steps | None:
    possible: list[Steps] = []
    found = set()
    for call, (program, steps) in _runs.copy().items():
        if program is None or program not in found:
            if call.is_running():
                found.add(program)
            if not call.has_run:
                possible.append(steps)
    return (min(possible)[0], max(last for _, last in possible)) if possible else None


@functools.cache
def _waiter(forks: int) -> "SimpleQueue[tuple[Call, list[Any]]]":
    """Each process has a thread that forgets runs as they end."""
    queue: SimpleQueue[tuple[Call, list[Any]]] = SimpleQueue()

    def forget(call: Call, tokens: list[Any]) -> None:
        for token in tokens:
            with suppress(Exception):  # A failed program is JAX's to report.
                token.block_until_ready()
        _runs.pop(call, None)

    def keep_forgetting() -> None:
        while True:
            forget(*queue.get())

    start_hidden(keep_forgetting)
    return queue


def follow_runs(execute: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    def run(program: Any, *args: Any) -> Any:
        steps = _host_steps() if getattr(program, "has_host_callbacks", False) else None
        if steps is None:
            return execute(program, *args)
        call, outer, is_awaited = Call(0), _thread.dispatching, False
        try:
            with guard("following a program with callbacks"):
                for earlier in list(_runs)[-1:]:
                    earlier.is_running()  # Before this run donates its result.
                devices = program._local_devices
                _runs[call] = id(program) if len(devices) == 1 else None, steps
                _thread.dispatching = steps
            results = execute(program, *args)
            with guard("following a program with callbacks"):
                arrays = [array for array in results if type(array) is ArrayImpl]
                call.follow(min(arrays, key=like_a_loss, default=None))
                if not call.has_run:
                    tokens = [runtime_tokens.output_runtime_tokens[device] for device in devices]
                    _waiter(current.forks).put((call, tokens))
                    is_awaited = True
            return results
        finally:
            _thread.dispatching = outer
            if not is_awaited:
                _runs.pop(call, None)

    return run
