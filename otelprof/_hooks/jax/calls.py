"""Sees the job's top-level calls of compiled functions.

Only JAX's public names are patched, so the functions inside `jax.numpy` stay as they are.
"""

import operator
import os
import sys
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from jax._src import source_info_util
from jax._src.core import trace_state_clean
from jax.tree_util import tree_leaves

from otelprof._core.frames import uncounted
from otelprof._core.guard import guard
from otelprof._hooks.jax.device import clock
from otelprof._hooks.jax.functions import Function, compiled_function, function_for
from otelprof._hooks.jax.steps import steps
from otelprof._hooks.patching import Patch

_own = object.__getattribute__


class _Thread(threading.local):
    # With `disable_jit`, or from a callback, one call runs inside another with no tracing.
    in_call = False


_thread = _Thread()


@uncounted
def _run(function: Function, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    began_ns = 0
    try:
        function.is_unused = False
        if not _thread.in_call and trace_state_clean() and steps.before(function, args, kwargs):
            began_ns = clock.before_call()
    except Exception:
        with guard("finding JAX's steps"):
            raise
    if not began_ns:
        return call(*args, **kwargs)
    try:
        _thread.in_call = True
        with function.span:
            result = call(*args, **kwargs)
    finally:
        _thread.in_call = False
    try:
        leaves = tree_leaves(result)
        function.returned(leaves)
        clock.after_call(began_ns, function.telltale(leaves))
        steps.after(function, leaves)
    except Exception:
        with guard("finding JAX's steps"):
            raise
    return result


class _Watched:
    """Stands in for a jitted function. JAX's own is a C++ object whose call cannot be patched."""

    __slots__ = ("__weakref__", "_parts")

    def __init__(self, jitted: Any, function: Function) -> None:
        object.__setattr__(self, "_parts", (function, jitted))

    @uncounted
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, jitted = _own(self, "_parts")
        return _run(function, jitted, args, kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattribute__(self, name: str) -> Any:
        """This gives JAX's `__class__` too, so `isinstance` holds."""
        if name in ("__call__", "__get__", "__reduce_ex__"):
            return _own(self, name)
        return getattr(_jitted(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_jitted(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_jitted(self), name)

    def __dir__(self) -> list[str]:
        return dir(_jitted(self))

    def __repr__(self) -> str:
        return repr(_jitted(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as JAX's own does, and so loads where otelprof is absent."""
        jitted = _jitted(self)
        if type(jitted) is not FunctionType:
            return jitted.__reduce_ex__(protocol)
        # `pmap` gives a plain function. Those go by name, except with picklers that take code.
        pickler = sys._getframe(1).f_globals.get("__name__", "")
        if "cloudpickle" in pickler or "dill" in pickler:
            return operator.getitem, ((jitted,), 0)
        return jitted.__qualname__


def _jitted(watched: _Watched) -> Any:
    return _own(watched, "_parts")[1]


def _watch(made: Any, source: object, mapped: bool) -> Any:
    with guard("watching a jitted function"):
        return _Watched(made, function_for(source, mapped))
    return made


def watch_results(transform: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    """For `jit` and `pmap`."""
    # Or JAX would give our frame as the source line of a nested call.
    source_info_util.register_exclusion(os.path.dirname(__file__))
    mapped = patch.name == "pmap"

    def make(*args: Any, **kwargs: Any) -> Any:
        made = transform(*args, **kwargs)
        # `jax.scipy` and the like are imported later, and use the public name for their helpers.
        caller = sys._getframe().f_back
        if not patch.active or (caller and caller.f_globals.get("__name__", "")[:4] == "jax."):
            return made
        if args or "fun" in kwargs:
            return _watch(made, args[0] if args else kwargs["fun"], mapped)
        return uncounted(lambda fun: _watch(made(fun), fun, mapped))

    return make


def watch_compiled(call: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    """For what `lower().compile()` returns."""

    def call_compiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:

        if not patch.active:
            return call(self, *args, **kwargs)
        return _run(compiled_function(self), MethodType(call, self), args, kwargs)

    return call_compiled
