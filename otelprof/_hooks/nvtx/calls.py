"""The calls of `otelprof.nvtx`."""

import contextlib
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from otelprof._core.guard import ignoring
from otelprof._hooks.nvtx import stacks, started
from otelprof._hooks.nvtx.native import find_native
from otelprof._record import ranges
from otelprof._record.compiling import compiling
from otelprof._record.decorate import decorate
from otelprof._record.values import text

_Function = TypeVar("_Function", bound=Callable[..., Any])


def rangePushA(message: str) -> int:
    """Begin a nested range, and return its zero-based depth."""
    if compiling():
        return 0
    message = text(message)
    if native := find_native():
        native.push(message)
    return stacks.domains()[None].push(message)


def rangePop() -> int:
    """End the innermost range, and return its zero-based depth, or -1 if none is open."""
    return 0 if compiling() else _pop(None)


def markA(message: str) -> None:
    """Add an event to the innermost open range, or to the step."""
    if not compiling():
        message = text(message)
        if native := find_native():
            native.mark(message)
        ranges.mark(message)


def rangeStartA(message: str) -> int:
    """Begin a range that nests in no other, and return an id with which any thread may end it."""
    if compiling():
        return 0
    message, native = text(message), find_native()
    return started.start(message, native.start(message) if native else 0)


def rangeEnd(range_id: int) -> None:
    """End the range that `rangeStartA` gave this id."""
    if not compiling():
        started.end(range_id)
        if native := find_native():
            # It is no id, so there is nothing to end.
            with ignoring(TypeError, OverflowError):
                native.end(range_id)


def _pop(error: BaseException | None) -> int:
    depth = stacks.domains()[None].pop(error)
    if native := find_native():
        native.pop()
    if depth == stacks.UNDERFLOW:
        stacks.complain("an NVTX pop has no push in its thread, so it is ignored")
    return depth


class _Pushed:
    def __init__(self, message: str) -> None:
        self._message = message

    def __enter__(self) -> None:
        rangePushA(self._message)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not compiling():
            _pop(error)

    def __call__(self, function: _Function) -> _Function:
        inner = getattr(function, "__func__", function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            # A push that stayed across a `yield` would take the caller's next pop.
            return ranges.named(self._message)(function)
        return decorate(function, self)


def range(msg: str, *args: object, **kwargs: object) -> _Pushed:
    """Push and pop round a block or a function. Further arguments go to `msg.format`."""
    if compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    return _Pushed(msg.format(*args, **kwargs) if args or kwargs else msg)


def range_push(msg: str) -> int:
    """`rangePushA`, as torch spells it."""
    return rangePushA(msg)


def mark(msg: str) -> None:
    """`markA`, as torch spells it."""
    markA(msg)


def range_start(msg: str) -> int:
    """`rangeStartA`, as torch spells it."""
    return rangeStartA(msg)


range_pop = rangePop
range_end = rangeEnd
