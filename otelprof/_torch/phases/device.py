"""Times phases on a CUDA device with pooled events, read once they are done, and samples memory.

An event is recorded wherever the innermost phase changes, so the time from one event to the next
belongs to one phase, and nested phases need no subtraction.
"""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from otelprof import _attributes as names
from otelprof._guard import guard
from otelprof._patching import Patches
from otelprof._record.annotations import annotate_step, before_step_ends, before_stop, record_memory
from otelprof._record.current import current
from otelprof._torch.uncompiled import see_through, uncompiled

MAX_EVENTS_IN_STEP = 4096
MAX_UNREAD_STEPS = 8
_MEMORY_EVERY_S = 1.0

# An event, and the phase that runs from it to the next.
_Mark = tuple[Any, str | None]


def _used_devices() -> list[int]:
    """Those with a context. Touching any other would make one, which takes hundreds of MB."""
    if not torch.cuda.is_initialized():
        return []
    devices = range(torch.cuda.device_count())
    return [device for device in devices if torch._C._cuda_hasPrimaryContext(device)]


class DeviceClock:
    """Follows the stream that is current when an outermost phase begins. Never raises or waits."""

    def __init__(self) -> None:
        # Those that were in use when it started to run.
        self.devices: list[int] = []
        self.reset()

    def reset(self) -> None:
        self.devices.clear()
        self.running = False
        # Graph captures under way on any thread. Querying an event during one would abort it.
        self.captures = 0
        self._failed = False
        self._device = 0
        self._stream: Any = None
        self._open: list[str] = []
        self._marks: list[_Mark] = []
        self._whole = True
        self._unread: deque[tuple[int, list[_Mark]]] = deque(maxlen=MAX_UNREAD_STEPS)
        self._pool: list[Any] = []
        self._memory_due = 0.0

    @uncompiled
    def enter(self, phase: str, only_nested: bool = False) -> bool:
        """Returns whether to call `leave`."""
        try:
            if (only_nested and not self._open) or self._capturing():
                return False
            stream = torch.cuda.current_stream(self._device)
            if not self._open:
                self._stream = stream
            elif stream != self._stream:
                return False  # Work on a side stream holds the step up only where it is awaited.
            self._open.append(phase)
            self._mark()
        except Exception as error:
            self._fail(error)
        return self.running

    @uncompiled
    def leave(self) -> None:
        if not self._open:
            return
        try:
            self._open.pop()
            if self._capturing():
                self._whole = False
            else:
                self._mark()
        except Exception as error:
            self._fail(error)

    def end_step(self, step: int) -> None:
        try:
            if not self.running:
                self.look_for_device()
            elif self._capturing():
                self._marks, self._whole = [], not self._open
            else:
                self._close_marks(step)
                self.read_finished()
                self._sample_memory()
        except Exception as error:
            self._fail(error)

    def look_for_device(self) -> None:
        if not self._failed and (devices := _used_devices()):
            chosen = torch.cuda.current_device()
            self._device = chosen if chosen in devices else devices[0]
            self.devices[:], self.running = devices, True

    def read_finished(self) -> None:
        if not self.running or self._capturing():
            return
        # Newest first: that is the one most likely to be pending.
        while self._unread and all(event.query() for event, _ in reversed(self._unread[0][1])):
            step, marks = self._unread.popleft()
            totals: dict[str, int] = {}
            for (start, phase), (end, _) in itertools.pairwise(marks):
                if phase is not None:
                    name = names.PHASE_DEVICE_DURATION.format(phase)
                    totals[name] = totals.get(name, 0) + round(start.elapsed_time(end) * 1e6)
            self._pool += [event for event, _ in marks]
            annotate_step(tuple(totals.items()), step=step)

    def _capturing(self) -> bool:
        if self.captures:
            return True
        # This asks the current device, so it must be the one known to have a context.
        on_ours = torch.cuda.current_device() == self._device
        return on_ours and bool(torch.cuda.is_current_stream_capturing())

    def _mark(self) -> None:
        if len(self._marks) >= MAX_EVENTS_IN_STEP:
            self._whole = False
            return
        event = self._pool.pop() if self._pool else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((event, self._open[-1] if self._open else None))

    def _close_marks(self, step: int) -> None:
        if self._open:
            self._mark()
        marks, whole, self._marks, self._whole = self._marks, self._whole, [], True
        if self._open:
            self._mark()
        # Part of a step would pass for a fast step, so it gets no device times at all.
        if not whole:
            self._pool += [event for event, _ in marks]
        elif marks:
            self._unread.append((step, marks))

    def _sample_memory(self) -> None:
        if (now := time.monotonic()) < self._memory_due:
            return
        self._memory_due = now + _MEMORY_EVERY_S
        for device in _used_devices():
            stats = torch.cuda.memory_stats_as_nested_dict(device)
            if "allocated_bytes" in stats:
                allocated, reserved = (
                    stats["allocated_bytes"]["all"],
                    stats["reserved_bytes"]["all"],
                )
                record_memory(
                    f"cuda:{device}", allocated["current"], reserved["current"], allocated["peak"]
                )

    def _fail(self, error: Exception) -> None:
        self.reset()
        self._failed = True
        with guard("timing phases on the device"):
            raise error


clock = DeviceClock()


def _stop_in_child() -> None:
    # The events are kept, because freeing them calls CUDA, which a forked child must not.
    clock.running = False


os.register_at_fork(after_in_child=_stop_in_child)


def _before_capture(begin: Callable[..., Any]) -> Callable[..., Any]:
    @see_through
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        clock.captures += 1
        try:
            return begin(*args, **kwargs)
        except BaseException:
            clock.captures = max(clock.captures - 1, 0)
            raise

    return capture_begin


def _after_capture(end: Callable[..., Any]) -> Callable[..., Any]:
    @see_through
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            clock.captures = max(clock.captures - 1, 0)

    return capture_end


def _end_step() -> None:
    if current.session is not None:
        clock.end_step(current.session.step_num)


def install(patches: Patches) -> None:
    patches.on_undo(clock.reset)
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _before_capture)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _after_capture)
    patches.on_undo(before_step_ends(_end_step, clock.devices))
    patches.on_undo(before_stop(lambda seconds: clock.read_finished()))
    clock.look_for_device()
