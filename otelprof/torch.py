"""`torch.profiler`, shipped as OpenTelemetry traces. Change the import and keep the code."""

from typing import Any

import torch.profiler
from torch.profiler import (
    ProfilerActivity,
    record_function,
    supported_activities,
    tensorboard_trace_handler,
)

from otelprof._hooks.torch.handler import otlp_trace_handler
from otelprof._hooks.torch.profiler import profile
from otelprof._hooks.torch.scatter_gather import gather, scatter, scatter_kwargs
from otelprof._record.schedule import ProfilerAction, schedule

__all__ = [
    "ProfilerAction",
    "ProfilerActivity",
    "gather",
    "otlp_trace_handler",
    "profile",
    "record_function",
    "scatter",
    "scatter_kwargs",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]


def __getattr__(name: str) -> Any:
    """The rest of `torch.profiler`'s names, which differ by version."""
    if name.startswith("__") or not hasattr(torch.profiler, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.profiler, name)
