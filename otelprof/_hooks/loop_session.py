"""A session for someone else's loop, in which not all time is steps."""

import time
from collections.abc import Mapping

from otelprof._hooks import surroundings
from otelprof._record.framework import Framework
from otelprof._record.plan import Decision, Plan
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session


class LoopSession(Session):
    """It starts outside any step. `resume` or `begin_step` begins one."""

    def __init__(self, schedule: Schedule | None, settings: Mapping[str, object]) -> None:
        super().__init__(schedule, settings, surroundings)
        self.paused = True

    @property
    def has_framework(self) -> bool:
        return self._framework is not None

    @property
    def steps_done(self) -> int:
        return self._steps_done

    def use(self, framework: Framework) -> None:
        """Take windows with this framework's profiler. Call it before the first step."""
        self._framework = framework
        self._plan = Plan(self._plan.schedule, self.settings, has_framework=True)
        self._windows = self._new_windows()

    def start(self, ship_start_up: bool = False) -> None:
        self.paused = True
        self._decision = Decision(ships=ship_start_up)
        super().start()

    def pause(self) -> None:
        """What follows the last step is not a step. An open window is saved, so it cannot grow."""
        if not self.paused:
            self._at_boundary(self._pause)

    def resume(self) -> None:
        """Begin the next step now."""
        if self.paused:
            self._at_boundary(self._resume)

    def step(self, samples: int | None = None, tokens: int | None = None) -> None:
        self.resume()
        super().step(samples, tokens)

    def begin_step(self, number: int, opener: object) -> bool:
        self.paused = False
        return super().begin_step(number, opener)

    def _pause(self) -> None:
        if not self._explicit:
            self.paused = True
            self._end(None)
            self._windows.move_to(None)
            self._decision = Decision(ships=self._plan.schedule is None)
            self._begin(None, time.monotonic_ns())

    def _resume(self) -> None:
        self.paused = False
        self._begin(self.step_num, self._end(None))

    def _begin(self, number: int | None, ended_ns: int, decision: Decision | None = None) -> None:
        super()._begin(None if self.paused else number, ended_ns, decision)

    def _explain_silence(self) -> None:
        # The usual advice for no steps at all is to call `step()`, which here is our job.
        if self._steps_done:
            super()._explain_silence()
