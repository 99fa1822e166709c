"""The forward phase: each call of a module that is not inside another.

torch's global module hooks would slow every nested call, and the compiler would trace them. So we
stand in for `Module._call_impl`, as `outermost.py` describes.

Compiled code checks that `Module` is as it was when it was compiled. Once anything is compiled,
we therefore leave `Module` alone, and stand in only on the classes that the job calls outermost.
"""

import functools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from otelprof._core.guard import guard
from otelprof._hooks.lifetimes import RUN
from otelprof._hooks.patching import Patch
from otelprof._hooks.torch.phases import outermost
from otelprof._hooks.torch.phases.outermost import OUTERMOST, run_forward
from otelprof._hooks.torch.phases.timing import NO_GRAPH_TASK, graph_task, thread
from otelprof._hooks.torch.steps import steps
from otelprof._hooks.torch.uncompiled import compiler_is_watching, see_through, uncompiled
from otelprof._record.annotations import before_step_ends

_MODULE_CALL = Module._wrapped_call_impl.__code__
_MAX_SCOUTED_EVENTS = 200_000


@uncompiled
def _is_outermost() -> bool:
    # On autograd's threads, a module is an activation checkpoint's recomputation.
    return thread.inside in OUTERMOST and graph_task() == NO_GRAPH_TASK


class _TimedCallImpl:
    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle saves a class's attributes, for a process that may not have otelprof.
        return operator.getitem, ((self._function,), 0)

    @see_through
    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return self._function
        if is_dynamo_compiling():
            return functools.partial(self._function, module)
        if sys._getframe(1).f_code is _MODULE_CALL and _is_outermost():
            return MethodType(self._timed, module)
        return MethodType(self._function, module)

    @see_through
    def _timed(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_forward(args[0], self._function, args, kwargs)


class _TimedCompiledCall:
    """Stands in for what `module.compile()` left on a module, which goes round `_call_impl`."""

    def __init__(self, module: Any, compiled: Callable[..., Any]) -> None:
        self._module, self.__wrapped__ = weakref.ref(module), compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    @see_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _is_outermost():
            return run_forward(self._module(), self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)


class _Scout:
    """Watches one step with Python's profiling hook, to learn which modules are outermost."""

    def __init__(self, patch: Patch, on_every_module: Patch) -> None:
        self._stop_asking: Callable[[], None] | None = None
        self._patch, self._on_every_module = patch, on_every_module
        self._events_left, self._has_compiled = 0, False
        self._compiled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        patch.on_undo(self._release)

    def take_over(self) -> None:
        """Give `Module` its own function back, and look at the next step."""
        if self._on_every_module.active:
            self._on_every_module.undo()
            self._stop_asking = before_step_ends(self.look)

    def adopt_caller(self) -> None:
        """The first compilation may be under a module's call, in a loop that has no steps yet."""
        if not self._has_compiled:
            self._has_compiled = True
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            if calls := [frame for frame in frames if frame.f_code is _MODULE_CALL]:
                self._adopt(calls[-1].f_locals["self"])

    def look(self) -> None:
        """End the look that is under way, or begin one if the hook is free."""
        if sys.getprofile() == self._see:
            self._finish()
        elif sys.getprofile() is None:
            self._events_left = _MAX_SCOUTED_EVENTS
            sys.setprofile(self._see)

    def pause(self) -> None:
        if sys.getprofile() == self._see:
            sys.setprofile(None)

    @see_through
    def _see(self, frame: FrameType, event: str, argument: object) -> None:
        self._events_left -= 1
        if self._events_left < 0 or not self._patch.active:
            self._finish()
        elif frame.f_code is _MODULE_CALL and event == "call":
            outermost_call = _is_outermost()
            if outermost_call and not compiler_is_watching():
                self._adopt(frame.f_locals["self"])

    @uncompiled
    def _adopt(self, module: Any) -> None:
        with guard("timing a module"):
            compiled = vars(module).get("_compiled_call_impl")
            if compiled is None:
                kind = type(module)
                if not isinstance(vars(kind).get("_call_impl"), _TimedCallImpl):
                    self._patch.replace(kind, "_call_impl", _TimedCallImpl(kind._call_impl))
            elif not isinstance(compiled, _TimedCompiledCall):
                vars(module)["_compiled_call_impl"] = _TimedCompiledCall(module, compiled)
                self._compiled[id(module)] = module

    @uncompiled
    def _finish(self) -> None:
        self.pause()
        stop_asking, self._stop_asking = self._stop_asking, None
        if stop_asking is not None:
            stop_asking()

    def _release(self) -> None:
        self._finish()
        for module in list(self._compiled.values()):
            if isinstance(timed := vars(module).get("_compiled_call_impl"), _TimedCompiledCall):
                vars(module)["_compiled_call_impl"] = timed.__wrapped__


_scouts: list[_Scout] = []


def time_forward(call_impl: Any, patch: Patch) -> Any:
    on_every_module = patch.part()
    _scouts.append(scout := _Scout(patch, on_every_module))
    patch.on_undo(_scouts.clear)
    converter = sys.modules.get("torch._dynamo.convert_frame")
    if converter is not None and converter.input_codes.seen:
        scout.take_over()
        scout.look()
    else:
        stand_in = outermost.stand_in(vars(Module)["_call_impl"], on_every_module)
        on_every_module.replace(Module, "_call_impl", stand_in or _TimedCallImpl(call_impl))
    return call_impl


def before_tracing() -> None:
    for scout in _scouts:
        scout.take_over()
        scout.pause()
        if RUN.holders:
            scout.adopt_caller()


def make_way_for_export(trace: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    def trace_without_us(*args: Any, **kwargs: Any) -> Any:
        before_tracing()
        return trace(*args, **kwargs)

    return trace_without_us


@uncompiled
def _around_compiled_call() -> Callable[[], None]:
    return steps.end_deferred_step


def follow_decorator(decorate: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @see_through
    def decorate_without_us(context: Any, /, *args: Any, **kwargs: Any) -> Any:
        fn = args[0] if args else None
        # `module.compile()`: the compiler decides now, from the code's file, where to begin.
        if type(fn) is MethodType and fn.__func__ is vars(Module)["_call_impl"]:
            for scout in _scouts:
                scout.take_over()
        # A context calls each of these as it is entered, and their results as it is left.
        hooks = getattr(context, "enter_exit_hooks", None)
        if RUN.holders and hooks is not None and _around_compiled_call not in hooks:
            hooks.append(_around_compiled_call)
        return decorate(context, *args, **kwargs)

    return decorate_without_us
