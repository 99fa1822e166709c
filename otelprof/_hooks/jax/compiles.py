"""Tracing, lowering and compilation as `compile` spans, from `jax.monitoring`."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from jax import monitoring

from otelprof._core import attributes as names
from otelprof._core.guard import guard
from otelprof._core.model import Attributes
from otelprof._hooks.patching import Patch
from otelprof._record.annotations import annotate_step, phase_range, record_interval
from otelprof._record.ranges import Range
from otelprof._record.values import text

_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_WRAPPED = re.compile(r"(?:p?jit|pmap)(?:\((.+)\)|_(.+))")
_MOST_NAMES = 10_000
_MOST_SIGNATURES, _MOST_CHANGES = 512, 8
# JAX tells us only a name, and unrelated functions share these.
_NAMELESS = ("<lambda>", "_lambda", "_lambda_", "<unnamed function>", "unknown")

# It outlasts a profiler, so that the next one still knows a recompilation.
_compiled: set[str] = set()
# For each function, by its name and source line: its arguments' types when it was last lowered.
_signatures: dict[str, dict[str, str]] = {}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.open: list[Range] = []
        self.cache_hit = False
        # When its last compilation ended, before which the device cannot have begun the call.
        self.ended_ns = 0
        # The function that it lowered last, and how the arguments differ from the time before.
        self.changes: tuple[str, tuple[str, ...]] = ("", ())


thread = _PerThread()


def function_name(fun_name: object) -> str:
    name = text(fun_name or "unknown", 256)
    wrapped = _WRAPPED.fullmatch(name)
    return (wrapped[1] or wrapped[2]) if wrapped else name


class _Compiles:
    def began(self, event: str, value: float, fun_name: object = None, **_: object) -> None:
        """An open range tells a long compilation from a hang."""
        if stage := _STAGES.get(event):
            span = phase_range("compile", f"{stage}: {function_name(fun_name)}")
            thread.open.append(span)
            span.begin()

    def happened(self, event: str, **_: object) -> None:
        if event == _CACHE_HIT:
            thread.cache_hit = True

    def ended(
        self, event: str, start_s: float, end_s: float, fun_name: object = None, **_: object
    ) -> None:
        stage = _STAGES.get(event)
        if stage is None:
            return
        function = function_name(fun_name)
        thread.ended_ns = time.monotonic_ns()
        attributes: Attributes = ((names.CODE_FUNCTION, function), (names.COMPILE_STAGE, stage))
        if stage == "compile":
            attributes += self._count(function)
        if thread.open:
            thread.open.pop().end(attributes)
        else:
            duration_ns = int((end_s - start_s) * 1e9)
            record_interval(f"{stage}: {function}", "compile", duration_ns, attributes, "compile")

    def _count(self, function: str) -> Attributes:
        annotate_step(((names.COMPILATIONS, 1),), add=True)
        before = function in _compiled
        if len(_compiled) < _MOST_NAMES:
            _compiled.add(function)
        hit, thread.cache_hit = thread.cache_hit, False
        again: Attributes = () if function in _NAMELESS else ((names.RECOMPILED, before),)
        (lowered, changes), thread.changes = thread.changes, ("", ())
        if changes and lowered == function:
            again += ((names.COMPILE_CHANGED, changes),)
        return (*again, (names.COMPILE_CACHE_HIT, hit))


_compiles = _Compiles()
LISTENERS: dict[str, Callable[..., None]] = {
    "register_scalar_listener": _compiles.began,
    "register_event_listener": _compiles.happened,
    "register_event_time_span_listener": _compiles.ended,
}


def _note_changes(module_name: str, jaxpr: Any) -> None:
    source = jaxpr.jaxpr.debug_info
    titles = source.arg_names or ()
    if len(titles) != len(jaxpr.in_avals):
        titles = [""] * len(jaxpr.in_avals)
    now = {
        title or str(at): aval.str_short() + " (weak)" * getattr(aval, "weak_type", False)
        for at, (title, aval) in enumerate(zip(titles, jaxpr.in_avals, strict=True))
    }
    before = _signatures.pop(source.func_src_info, now)
    _signatures[source.func_src_info] = now
    for oldest in list(_signatures)[:-_MOST_SIGNATURES]:
        _signatures.pop(oldest, None)
    changes = [
        text(f"{title}: {before.get(title, 'absent')} -> {now.get(title, 'absent')}", 256)
        for title in before | now
        if before.get(title) != now.get(title)
    ]
    thread.changes = function_name(module_name), tuple(changes[:_MOST_CHANGES])


def compare_arguments(lower: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    def lower_and_compare(*args: Any, **kwargs: Any) -> Any:
        if patch.active:
            with guard("comparing a function's arguments"):
                _note_changes(*args[:2])
        return lower(*args, **kwargs)

    return lower_and_compare


def listen(register: Callable[[Any], None], patch: Patch) -> Any:
    def guarded(*args: Any, **kwargs: Any) -> None:
        """A listener's exception would reach the user's code."""
        if patch.active:
            with guard("recording a compilation"):
                LISTENERS[patch.name](*args, **kwargs)

    register(guarded)
    # Older versions of JAX have no way to remove one.
    if unregister := getattr(monitoring, f"un{patch.name}", None):
        patch.on_undo(partial(_remove, unregister, guarded))
    return register


def _remove(unregister: Callable[[Any], None], listener: Callable[..., None]) -> None:
    with suppress(AssertionError, ValueError):  # The job has cleared all listeners.
        unregister(listener)
