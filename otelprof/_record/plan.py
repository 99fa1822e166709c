"""Decides what happens in each step, from the schedule, captures and the chosen ranks."""

from typing import NamedTuple

from otelprof._core.guard import pass_on_if_signalled, warn, warn_once
from otelprof._core.settings import Settings
from otelprof._record.schedule import (
    NONE,
    RECORD,
    RECORD_AND_SAVE,
    Cycles,
    ProfilerAction,
    Schedule,
    action_in_window,
    as_action,
    backoff_schedule,
)
from otelprof._spool.documents import Capture

_CAPTURE_WARMUP = 1
_CAPTURE_SEARCH_STEPS = 200
_LOOK_AHEAD_STEPS = 128
_SEARCH_STEPS = 20_000


class Decision(NamedTuple):
    # What this rank's window does.
    action: ProfilerAction = NONE
    ships: bool = False
    captured: bool = False
    # Some rank's profiler runs, which slows all that wait for it.
    profiled: bool = False


IDLE = Decision()


class Plan:
    def __init__(self, schedule: Schedule | None, settings: Settings, has_framework: bool) -> None:
        self.schedule = schedule
        self._settings = settings
        self.has_framework = has_framework
        self._capture: Capture | None = None
        if schedule is not None:
            as_action(schedule(settings.start_step))

    def decide(self, step: int, steps_done: int, rank: int) -> Decision:
        action, ranks = self._usual(step, steps_done), self._settings.profile_ranks
        always = self.schedule is None and (ranks is None or rank in ranks)
        captured = False
        if action is NONE and (capture := self._capture) is not None:
            position = step - capture.at_step + _CAPTURE_WARMUP
            action = action_in_window(position, _CAPTURE_WARMUP, capture.steps)
            if position >= _CAPTURE_WARMUP + capture.steps:
                self._capture = None
            if action is not NONE:
                captured, ranks = True, capture.ranks or ranks
        if action is NONE and not always:
            return IDLE
        profiled = action is not NONE and self.has_framework
        if ranks is not None and rank not in ranks:
            return Decision(NONE, always, False, profiled)
        records = action is RECORD or action is RECORD_AND_SAVE
        return Decision(action, always or records, captured, profiled)

    def idle_until(self, step: int) -> int:
        """A step up to which none from `step` on needs a decision, unless a capture is accepted."""
        schedule = self.schedule
        # Any other schedule may keep state, and so is asked once a step, as torch asks it.
        if self._capture is None and (schedule is backoff_schedule or type(schedule) is Cycles):
            ahead = range(step, step + _LOOK_AHEAD_STEPS)
            return next((at for at in ahead if schedule(at) is not NONE), ahead.stop)
        return step

    def is_used_up(self, step: int) -> bool:
        """Whether the schedule's windows all lie before `step`, as far as a look can tell."""

        def has_window(steps: range) -> bool:
            return any(self._usual(at, 0) is not NONE for at in steps)

        earlier = range(step - 1, max(step - _SEARCH_STEPS, 0) - 1, -1)
        return has_window(earlier) and not has_window(range(step, step + _SEARCH_STEPS))

    def accept(self, capture: Capture, step: int, steps_done: int) -> bool:
        """Plan a capture on the first free steps that are still ahead. False: ask again later."""
        if self._capture is not None and step >= self._capture.at_step - _CAPTURE_WARMUP:
            return False
        first = max(capture.at_step, step + _CAPTURE_WARMUP)
        for at_step in range(first, first + _CAPTURE_SEARCH_STEPS):
            needed = range(at_step - _CAPTURE_WARMUP, at_step + capture.steps)
            if all(self._usual(at, steps_done + at - step) is NONE for at in needed):
                if at_step != capture.at_step:
                    warn(f"step {capture.at_step} is past or taken, so capturing from {at_step}")
                if self._capture is not None and self._capture.at_step != at_step:
                    warn(f"a capture at step {at_step} replaces that at {self._capture.at_step}")
                self._capture = Capture(at_step=at_step, steps=capture.steps, ranks=capture.ranks)
                return True
        warn("no capture was taken, because the schedule's own windows leave no room for one")
        return True

    def _usual(self, step: int, steps_done: int) -> ProfilerAction:
        if self.schedule is None:
            limit = self._settings.max_window_steps
            if not self.has_framework:
                return NONE
            return RECORD if limit is None else action_in_window(steps_done, 0, limit)
        try:
            action = self.schedule(step)
            return NONE if action is NONE else as_action(action)
        except Exception as error:
            pass_on_if_signalled(error)
            warn_once(
                "schedule-raised", f"the schedule failed at step {step}, so it idles: {error!r}"
            )
            return NONE
