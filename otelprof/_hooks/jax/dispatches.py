"""Finds the step that dispatched the program whose callback is running.

A program with callbacks is always dispatched from Python. Its runs on one accelerator keep their
order, and on a CPU so do runs that are given the last one's results. A callback comes from the
first of such a series that has not ended. A result tells that exactly. Where all are donated, only
the run's token is left, which can be waited for but not asked.
"""

import functools
import threading
import weakref
from _queue import SimpleQueue
from collections.abc import Callable, Sequence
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
    # The series of this thread's last run, and some of that run's results.
    series: object = None
    results: "Sequence[weakref.ref[Any]]" = ()


_thread = _Thread()
# The runs that may not have ended, oldest first, each with its series, if it is in one.
_runs: dict[Call, tuple[object, Steps]] = {}
_MOST_RESULTS = 64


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
    for call, (series, steps) in _runs.copy().items():
        if series is None or series not in found:
            if call.is_running():
                found.add(series)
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


def _series_of(program: Any, args: Sequence[object]) -> object:
    devices = program._local_devices
    if len(devices) != 1:
        return None
    if devices[0].platform != "cpu":
        return id(program)
    earlier = {id(array) for result in _thread.results if (array := result()) is not None}
    return _thread.series if not earlier.isdisjoint(map(id, args)) else object()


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
                _thread.series = _series_of(program, args)
                _runs[call] = _thread.series, steps
                _thread.dispatching = steps
            results = execute(program, *args)
            with guard("following a program with callbacks"):
                arrays = [array for array in results if type(array) is ArrayImpl]
                _thread.results = [weakref.ref(array) for array in arrays[:_MOST_RESULTS]]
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
