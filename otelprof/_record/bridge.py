"""Passes ranges to a framework's profiler during a window, so that operators nest under them."""

from collections.abc import Callable
from typing import Any

from otelprof._core.guard import guard

_MAX_OPEN = 10_000


class Bridge:
    def __init__(self, enter: Callable[[str], Any], leave: Callable[[Any], None]) -> None:
        self._enter, self._leave = enter, leave
        self._open: dict[tuple[int, str], list[Any]] = {}

    def enter(self, lane: int, name: str) -> None:
        with guard("passing a range to the framework's profiler"):
            if len(self._open) < _MAX_OPEN:
                self._open.setdefault((lane, name), []).append(self._enter(name))

    def leave(self, lane: int, name: str) -> None:
        with guard("passing a range to the framework's profiler"):
            # A range that began before the window has no handle.
            if handles := self._open.pop((lane, name), None):
                self._leave(handles.pop())
                if handles:
                    self._open[lane, name] = handles

    def close(self) -> None:
        """End what is open. In torch, a handle that outlives its window points at freed memory."""
        while self._open:
            self.leave(*next(reversed(self._open.copy())))
