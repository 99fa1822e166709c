"""Keeps count of what windows cost the job."""

import math

_BUDGET = 0.01


class Overhead:
    def __init__(self) -> None:
        self._quiet_ns = self._quiet_steps = 0
        self._profiled_ns = self._profiled_steps = 0
        self._paused_ns = 0

    def add_steps(self, steps: int, duration_ns: int, profiled: bool) -> None:
        if profiled:
            self._profiled_ns += duration_ns
            self._profiled_steps += steps
        else:
            self._quiet_ns += duration_ns
            self._quiet_steps += steps

    def add_pause(self, duration_ns: int) -> None:
        self._paused_ns += duration_ns

    def advice(self, windows: int) -> str | None:
        """What to tell the user, if the windows so far cost more than their share."""
        if not windows or not self._profiled_steps:
            return None
        profiled_step_ns = self._profiled_ns / self._profiled_steps
        usual_ns = self._quiet_ns / self._quiet_steps if self._quiet_steps else profiled_step_ns
        cost_ns = self._paused_ns + max(profiled_step_ns - usual_ns, 0) * self._profiled_steps
        share = cost_ns / (self._quiet_ns + self._profiled_ns + self._paused_ns)
        if share <= _BUDGET:
            return None
        needed = cost_ns / windows / (_BUDGET * max(usual_ns, 1))
        unit = 10 ** max(len(str(int(needed))) - 2, 0)
        wait = math.ceil(1.1 * needed / unit) * unit
        return (
            f"profiling windows have cost {share:.1%} of the job's time. With windows as long as "
            f"these, schedule(wait={wait}, ...) would keep that under {_BUDGET:.0%}"
        )
