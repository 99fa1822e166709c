"""An optimizer that is captured in a CUDA graph steps when the graph is replayed.

Ending a step during the capture could also end a window, whose wait for the device would abort it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from otelprof._hooks.patching import Patches
from otelprof._hooks.torch.uncompiled import see_through


class CapturedSteps:
    """Calls `on_replay` with the keys of the optimizers that a graph has just stepped."""

    def __init__(self, on_replay: Callable[[list[int]], None]) -> None:
        self._on_replay = on_replay
        self._keys: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        # While a graph is being captured, the optimizers that have stepped in it.
        self.capturing: list[int] | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._around_begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._around_end)
        patches.wrap(torch.cuda.CUDAGraph, "replay", self._around_replay)

    def _around_begin(self, begin: Any) -> Any:
        @see_through
        def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            outcome = begin(graph, *args, **kwargs)
            self.capturing = self._keys[graph] = []
            return outcome

        return capture_begin

    def _around_end(self, end: Any) -> Any:
        @see_through
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            self.capturing = None
            return end(*args, **kwargs)

        return capture_end

    def _around_replay(self, replay: Any) -> Any:
        @see_through
        def replay_and_tell(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            outcome = replay(graph, *args, **kwargs)
            if keys := self._keys.get(graph):
                self._on_replay(keys)
            return outcome

        return replay_and_tell
