"""Puts our versions of JAX's names in JAX's own modules, for a script that was not changed."""

import functools
from collections.abc import Callable

import jax

from otelprof._hooks.jax import annotations, debug, memory
from otelprof._hooks.patching import Patches


def adopt(on_step: Callable[[], None] | None = None) -> Callable[[], None]:
    """Feed whichever profiler is running, until the result is called.

    `on_step` is called as each step annotation is entered, and may start that profiler.
    """
    patches = Patches()
    annotations.follow_stock_steps(patches)
    patches.replace(jax.profiler, "TraceAnnotation", annotations.TraceAnnotation)
    patches.replace(jax.profiler, "annotate_function", annotations.annotate_function)
    patches.replace(jax.profiler, "device_memory_profile", memory.device_memory_profile)
    patches.replace(jax.profiler, "save_device_memory_profile", memory.save_device_memory_profile)
    patches.replace(jax.debug, "callback", debug.debug_callback)
    patches.replace(jax.debug, "print", debug.debug_print)
    if hasattr(jax.debug, "log"):
        patches.replace(jax.debug, "log", functools.partial(debug.debug_print, _use_logging=True))
    if on_step is not None:
        annotations.step_listeners.append(on_step)
        patches.on_undo(lambda: annotations.step_listeners.remove(on_step))
    return patches.undo
