"""Begins and ends a phase on the host's clock and the device's. This runs in every step."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from otelprof._guard import guard
from otelprof._model import Attributes
from otelprof._patching import Patches
from otelprof._record.annotations import before_step_ends, phase_range
from otelprof._record.ranges import Range
from otelprof._torch.phases.device import clock
from otelprof._torch.uncompiled import see_through, uncompiled

# The phase around one that has begun, and whether the device's clock follows the new one.
Entry = tuple[str | None, bool]


class _Thread(threading.local):
    # The innermost phase.
    inside: str | None = None


thread = _Thread()
_stepping_thread = 0
_graph_task = torch._C._current_graph_task_id


@uncompiled
def in_autograd() -> bool:
    """Whether this thread, which may be one of autograd's own, is running a backward pass."""
    return _graph_task() != -1  # type: ignore[no-any-return]


def holds_up_the_step() -> bool:
    """False on a background thread, whose waits cost the step nothing."""
    return threading.get_ident() == _stepping_thread or _graph_task() != -1


class Phase:
    """A named range of one phase. Neither method raises."""

    __slots__ = ("_range", "phase")

    def __init__(self, phase: str, name: str | None = None, span: Range | None = None) -> None:
        self.phase = phase
        self._range = span or phase_range(phase, name)

    @uncompiled
    def begin(self, attributes: Attributes = (), lane: int = 0) -> Entry:
        outer, thread.inside = thread.inside, self.phase
        try:
            if attributes or lane:
                self._range.begin(attributes, lane)
            else:
                self._range.__enter__()
        except Exception:
            # `guard` costs three calls, so the hot path enters it only to fail.
            with guard("timing a phase"):
                raise
        return outer, clock.running and holds_up_the_step() and clock.enter(self.phase)

    @uncompiled
    def end(self, entry: Entry, error: BaseException | None = None, lane: int = 0) -> None:
        thread.inside, on_device = entry
        if on_device:
            clock.leave()
        try:
            if error is not None or lane:
                self._range.end(error=error, lane=lane)
            else:
                self._range.__exit__(None, None, None)
        except Exception:
            with guard("timing a phase"):
                raise

    @see_through
    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the job's function in this phase."""
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return self.finish(self.begin(), function, args, kwargs)

    @see_through
    def finish(
        self,
        entry: Entry,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call the job's function, and then end this phase, which has begun."""
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.end(entry, error)
            raise
        self.end(entry)
        return result


def timed_as(phase: Phase, patches: Patches) -> Callable[[Any], Any]:
    """For `Patches.wrap`. A call that is already in the phase gets no range of its own."""

    def wrapper_of(function: Callable[..., Any]) -> Callable[..., Any]:
        @see_through
        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not patches.active or thread.inside == phase.phase:
                return function(*args, **kwargs)
            return phase.finish(phase.begin(), function, args, kwargs)

        return timed

    return wrapper_of


def _note_stepping_thread() -> None:
    global _stepping_thread
    _stepping_thread = threading.get_ident()


def install(patches: Patches) -> None:
    _note_stepping_thread()
    patches.on_undo(before_step_ends(_note_stepping_thread))
