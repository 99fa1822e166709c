"""A profiler's life: its settings, its start and its stop."""

import atexit
import sys
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from otelprof._core.destination import resolve_destination
from otelprof._core.errors import UsageError
from otelprof._core.guard import guard, pass_on_if_signalled, warn, warn_once
from otelprof._core.settings import Settings, resolve_settings, sdk_disabled
from otelprof._record import annotations, gc_hook
from otelprof._record.compiling import quickest_compiling
from otelprof._record.current import current
from otelprof._record.failures import failure_of
from otelprof._record.framework import Framework
from otelprof._record.membership import Group
from otelprof._record.recording import Recording
from otelprof._record.schedule import (
    Schedule,
)
from otelprof._record.stepping import Stepping


class Surroundings(Protocol):
    """The frameworks that the job has loaded."""

    def find_group(self) -> Group | None: ...

    def attach(self, owner: object, phases: bool) -> None: ...

    def detach(self, owner: object) -> None: ...


def open_recording(settings: Settings, find_group: Callable[[], Group | None]) -> Recording | None:
    """A recording, or `None` where OpenTelemetry is turned off or there is no room for one."""
    if not sdk_disabled():
        with guard("starting to record"):
            try:
                return Recording(settings, resolve_destination(settings), find_group)
            except OSError as error:
                pass_on_if_signalled(error)
                warn(
                    f"nothing is recorded, as no spool can be made: {error}. Set OTELPROF_SPOOL_DIR"
                )
    return None


def checked_settings(options: Mapping[str, object]) -> Settings:
    settings = resolve_settings(options)
    if not sdk_disabled():
        resolve_destination(settings)
        resolve_destination(settings, "metrics")
    return settings


class Session(Stepping):
    """Bad settings raise here. Later, only the user's own handler can raise."""

    def __init__(
        self,
        schedule: Schedule | None,
        options: Mapping[str, object],
        surroundings: Surroundings,
        framework: Framework | None = None,
    ) -> None:
        if schedule is not None and not callable(schedule):
            raise UsageError(
                f"schedule={schedule!r}: expected otelprof.schedule(...) or a callable"
            )
        super().__init__(schedule, checked_settings(options), framework)
        self.surroundings = surroundings
        self._windows_before = 0
        # Compiled code that calls `step` checks this, so it must not change at the start.
        current.compiling = quickest_compiling()

    def start(self) -> None:
        if self.running:
            warn_once("started-twice", "this profiler is already running, so start() does nothing")
            return
        self.running = True
        self._windows_before += self._windows.count
        self._start_afresh(open_recording(self.settings, self.surroundings.find_group))
        atexit.register(self._stop_at_exit)
        with guard("starting the profiler"):
            if self._recording is not None:
                gc_hook.flush()  # Earlier collections are not this profiler's.
                current.push(self._recording.journal, self)
                self.surroundings.attach(self, self.settings.phases)
            self._begin(self.step_num, time.monotonic_ns())

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is what ends the job's loop, which fails the step that it interrupts."""
        recording = self._recording
        if not self.running or (recording is not None and recording.inherited):
            return
        self.running = False
        atexit.unregister(self._stop_at_exit)
        deadline = time.monotonic() + self.settings.shutdown_timeout_s
        try:
            for callback in list(annotations.stop_callbacks):
                with guard("waiting for pending callbacks"):
                    callback(self.settings.shutdown_timeout_s / 2)
            with guard("stopping the profiler"):
                failed = failure_of(error) is not None
                interrupted = self._in_step and (failed or self._explicit)
                if interrupted:
                    self._call_step_hooks()
                ended_ns = self._end(self.step_num if interrupted else None, error)
                self._windows.move_to(None)
                # The framework's own pause is not time spent waiting for delivery.
                deadline += (time.monotonic_ns() - ended_ns) / 1e9
                if not failed:
                    self._explain_silence()
        finally:
            self._windows.recover()
            if recording is not None:
                current.pop(recording.journal)
                with guard("removing hooks"):
                    self.surroundings.detach(self)
                with guard("waiting for delivery"):
                    recording.finish(deadline)
        self._raise_user_error()

    def _stop_at_exit(self) -> None:
        interactive = hasattr(sys, "ps1")
        self.stop(None if interactive else getattr(sys, "last_value", None))

    def _look_again(self) -> None:
        if self._recording is not None:
            self._recording.settle_identity()
            self.surroundings.attach(self, self.settings.phases)

    def _explain_silence(self) -> None:
        if self._plan.schedule is None or self._recording is None:
            return
        if not self._steps_done and not self._windows.count:
            warn(
                "no step was recorded, because step() was never called and so the schedule never "
                "left its first step. Call prof.step() at the end of each step"
            )
        elif not self._windows.count and self.settings.profile_ranks is None:
            warn(self._why_no_window())

    def _why_no_window(self) -> str:
        first = self.step_num - self._steps_done
        if self._plan.is_used_up(first):
            return (
                f"no window was taken, because the schedule is used up by step {first}, where this "
                "start began. Make a new profiler, or give the schedule a larger repeat"
            )
        which = "next" if self._windows_before else "first"
        return f"the job ended at step {self.step_num}, before the schedule's {which} window"
