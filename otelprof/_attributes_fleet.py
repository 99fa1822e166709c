"""Attributes of data points."""

from otelprof._attributes import _define

RANGE = _define(
    "otelprof.range", "data points", "A top-level range's name. `#` stands for a counter."
)
DISTURBED = _define(
    "otelprof.disturbed", "data points", "Start-up or a profiling window inflated these steps."
)
DEVICE_STATE = _define(
    "otelprof.device.state",
    "data points",
    "`busy`, `idle`, `compute`, `communication` or `exposed_communication`.",
)
OUTCOME = _define("otelprof.outcome", "data points", "`sent`, `folded`, `rejected` or `dropped`.")
