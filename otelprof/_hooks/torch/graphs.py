"""Follows the capture and replay of CUDA graphs.

No timing event may be read during a capture. An optimizer that is captured steps when the graph is
replayed: ending a step during the capture could also end a window, whose wait would abort it.
"""

import weakref
from collections.abc import Callable
from typing import Any

from otelprof._hooks.patching import Patch
from otelprof._hooks.torch.phases.device import clock
from otelprof._hooks.torch.uncompiled import see_through

# The keys of the optimizers that step in each graph.
steps_in: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()
# While a graph is being captured, its list in `steps_in`.
capturing: list[int] | None = None


def follow_begin(begin: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @see_through
    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        global capturing
        clock.captures += 1
        try:
            outcome = begin(graph, *args, **kwargs)
        except BaseException:
            clock.captures = max(clock.captures - 1, 0)
            raise
        capturing = steps_in[graph] = []
        return outcome

    return capture_begin


def follow_end(end: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @see_through
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        global capturing
        capturing = None
        try:
            return end(*args, **kwargs)
        finally:
            clock.captures = max(clock.captures - 1, 0)

    patch.on_undo(lambda: setattr(clock, "captures", 0))
    return capture_end
