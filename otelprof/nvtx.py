"""NVTX's ranges and marks as spans and events, with or without CUDA or torch.

Calls also go on to real NVTX where there is one. In code under `torch.compile` they do nothing.
"""

from otelprof._hooks.nvtx.calls import (
    mark,
    markA,
    range_end,
    range_pop,
    range_push,
    range_start,
    rangeEnd,
    rangePop,
    rangePushA,
    rangeStartA,
)
from otelprof._hooks.nvtx.calls import range as range

# Without `range`, so that `from otelprof.nvtx import *` leaves the built-in alone.
__all__ = [
    "mark",
    "markA",
    "rangeEnd",
    "rangePop",
    "rangePushA",
    "rangeStartA",
    "range_end",
    "range_pop",
    "range_push",
    "range_start",
]
