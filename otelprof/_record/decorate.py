"""Wraps a function of any kind in a context manager."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from otelprof._core.frames import uncounted

_Function = TypeVar("_Function", bound=Callable[..., Any])


def decorate(function: _Function, context: AbstractContextManager[None]) -> _Function:
    """A coroutine or generator is timed from its first step to its last."""

    # Not `compiling.py`'s, because a wrapper that is pickled by value must not name otelprof.
    def compiling() -> bool:
        modules = sys.modules
        return "torch._dynamo" in modules and bool(modules["torch.compiler"].is_dynamo_compiling())

    def call(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return function(*args, **kwargs)
        with context:
            return function(*args, **kwargs)

    async def wait(*args: Any, **kwargs: Any) -> Any:
        with context:
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return (yield from function(*args, **kwargs))
        with context:
            return (yield from function(*args, **kwargs))

    async def iterate_async(*args: Any, **kwargs: Any) -> Any:
        inner = function(*args, **kwargs)
        with context:
            advance = inner.asend(None)
            while True:
                try:
                    item = await advance
                except StopAsyncIteration:
                    return
                try:
                    advance = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    advance = inner.athrow(error)

    if isinstance(function, staticmethod | classmethod):
        return cast(_Function, type(function)(decorate(function.__func__, context)))
    wrapper: Any = call
    if inspect.iscoroutinefunction(function):
        wrapper = wait
    elif inspect.isgeneratorfunction(function):
        wrapper = iterate
    elif inspect.isasyncgenfunction(function):
        wrapper = iterate_async
    # torch.compile limits recompilation by code object, so wrappers must not share one.
    wrapper.__code__ = wrapper.__code__.replace()
    return cast(_Function, functools.wraps(function)(uncounted(wrapper)))
