"""`jax.profiler`, shipped as OpenTelemetry traces. Change the import and keep the code."""

from typing import Any

import jax.profiler
from jax.profiler import start_server, stop_server

from otelprof._hooks.jax.annotations import StepTraceAnnotation, TraceAnnotation, annotate_function
from otelprof._hooks.jax.debug import debug_callback, debug_print
from otelprof._hooks.jax.memory import device_memory_profile, save_device_memory_profile
from otelprof._hooks.jax.profiler import profile
from otelprof._hooks.jax.traces import start_trace, stop_trace, trace
from otelprof._record.schedule import schedule

__all__ = [
    "StepTraceAnnotation",
    "TraceAnnotation",
    "annotate_function",
    "debug_callback",
    "debug_print",
    "device_memory_profile",
    "profile",
    "save_device_memory_profile",
    "schedule",
    "start_server",
    "start_trace",
    "stop_server",
    "stop_trace",
    "trace",
]


def __getattr__(name: str) -> Any:
    """The rest of `jax.profiler`'s names, which differ by version."""
    if name.startswith("__") or not hasattr(jax.profiler, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jax.profiler, name)
