"""The wait/warmup/active schedule, and what a framework's profiler does between two actions."""

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

from otelprof._core.errors import UsageError


class ProfilerAction(enum.Enum):
    """What happens in a step. Equal to torch's action of the same name."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3

    # torch looks actions up in a dictionary, and does nothing for one that it does not find.
    def __eq__(self, other: object) -> bool:
        if isinstance(other, enum.Enum) and type(other).__name__ == "ProfilerAction":
            return self._name_ == other._name_
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self._name_)


NONE, WARMUP, RECORD, RECORD_AND_SAVE = ProfilerAction

Schedule = Callable[[int], Any]
Move = Literal["warn", "prepare", "start", "stop", "save"]

# From one step's action to the next one's. `None` is the profiler's end.
TRANSITIONS: dict[tuple[ProfilerAction, ProfilerAction | None], tuple[Move, ...]] = {
    (NONE, NONE): (),
    (NONE, WARMUP): ("prepare",),
    (NONE, RECORD): ("prepare", "start"),
    (NONE, RECORD_AND_SAVE): ("prepare", "start"),
    (NONE, None): (),
    (WARMUP, NONE): ("warn", "start", "stop"),
    (WARMUP, WARMUP): (),
    (WARMUP, RECORD): ("start",),
    (WARMUP, RECORD_AND_SAVE): ("start",),
    (WARMUP, None): ("start", "stop"),
    (RECORD, NONE): ("warn", "stop"),
    (RECORD, WARMUP): ("warn", "stop"),
    (RECORD, RECORD): (),
    (RECORD, RECORD_AND_SAVE): (),
    (RECORD, None): ("stop", "save"),
    (RECORD_AND_SAVE, NONE): ("stop", "save"),
    (RECORD_AND_SAVE, WARMUP): ("stop", "save", "prepare"),
    (RECORD_AND_SAVE, RECORD): ("stop", "save", "prepare", "start"),
    (RECORD_AND_SAVE, RECORD_AND_SAVE): ("stop", "save", "prepare", "start"),
    (RECORD_AND_SAVE, None): ("stop", "save"),
}


def as_action(value: object) -> ProfilerAction:
    if type(value) is ProfilerAction:
        return value
    for action in ProfilerAction:
        if action == value:
            return action
    raise UsageError(f"a schedule must return a ProfilerAction, not {value!r}")


def action_in_window(position: int, warmup: int, active: int) -> ProfilerAction:
    """The action `position` steps after a window's first warm-up step."""
    if not 0 <= position < warmup + active:
        return NONE
    if position < warmup:
        return WARMUP
    return RECORD_AND_SAVE if position == warmup + active - 1 else RECORD


@dataclass(frozen=True)
class Cycles:
    wait: int
    warmup: int
    active: int
    repeat: int
    skip_first: int
    skip_first_wait: int

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), int(field.name == "active")
            try:
                valid = operator.index(value) >= least or field.name == "skip_first_wait"
            except TypeError:
                valid = False
            if not valid:
                raise UsageError(
                    f"{field.name}={value!r}: expected a whole number, {least} or more"
                )

    def __call__(self, step: int) -> ProfilerAction:
        if step < self.skip_first:
            return NONE
        step += (self.wait if self.skip_first_wait else 0) - self.skip_first
        cycle, position = divmod(step, self.wait + self.warmup + self.active)
        if position < self.wait or 0 < self.repeat <= cycle:
            return NONE
        return action_in_window(position - self.wait, self.warmup, self.active)


def schedule(
    *,
    wait: int,
    warmup: int,
    active: int,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps, idle for `wait`, warm up for `warmup` and record `active`.

    The cycle runs `repeat` times, or for ever with 0. A true `skip_first_wait` leaves out the first
    wait. The result also works in a stock `torch.profiler.profile`.
    """
    return Cycles(wait, warmup, active, repeat, skip_first, skip_first_wait)


def backoff_schedule(step: int) -> ProfilerAction:
    """One early window of two steps, then gaps that double up to 5,000 steps."""
    warmup, active, longest_gap = 1, 2, 5000
    gap = 100
    position = step - 4
    while position >= warmup + active + gap and gap < longest_gap:
        position -= warmup + active + gap
        gap = min(2 * gap, longest_gap)
    if position >= 0:
        position %= warmup + active + gap
    return action_in_window(position, warmup, active)
