"""Notices that a rank has stopped stepping, and says while it lasts whether that is a hang.

Silence inside a range, a numbered step or a wait for a device is a stall. Elsewhere it is a pause,
and so is long work with no collective, which explains why the rank's peers wait.
"""

import contextlib
import time
from collections import Counter
from pathlib import Path

from otelprof._core import attributes as names
from otelprof._core.model import Attributes, Value
from otelprof._ship.journal import ranges
from otelprof._ship.journal.assembler import Assembler, last_step
from otelprof._ship.journal.shipments import Shipment
from otelprof._spool import folder
from otelprof._spool.pending import JournalState, Period, RecordedRange
from otelprof._spool.records import Label

_USUAL_STEPS = 10
_LEAST_TIMEOUT_S = 30.0
# For what is slow by nature: start-up, compilation and saving a checkpoint.
_PATIENT_TIMEOUT_S = 600.0
_WINDOW_PAUSE_S = 120.0
# The job looks for the request twice a second, unless the hang holds the GIL.
_STACKS_WAIT_S = 1.5
_SUSPENDED_AFTER_S = 5.0
_REPORTS_PER_STEP = 3
_MAX_LISTED = 64
_LEAST_SIGNS_OF_WORK = 3
_STALL, _PAUSE = Label("stall", "stall"), Label("pause", "pause")


class StallWatch:
    """Times are this process's own, since a sidecar need not share the job's clock."""

    def __init__(
        self, spool: Path, state: JournalState, assembler: Assembler, timeout_s: float | None
    ) -> None:
        self._spool, self._state, self._assembler = spool, state, assembler
        self._timeout_s = timeout_s
        self._progress_ns = state.progress_ns
        self._progress_at = self._looked_at = time.monotonic()
        self._asked_at: float | None = None
        self._paused = False
        # The counts of steps and collectives, since when they have stood, and progress since then.
        self._place, self._placed_at, self._signs = (-1, -1), 0.0, 0
        self._reported_serial, self._reports = -1, Counter[tuple[Label, bool]]()

    def look(self, now_ns: int, silence_counts: bool) -> Shipment | None:
        """Call this after each read. `now_ns` is on the job's clock."""
        state, now = self._state, time.monotonic()
        # If we were suspended, then most likely so was the job.
        if now - self._looked_at > _SUSPENDED_AFTER_S:
            self._progress_at += now - self._looked_at
        self._looked_at = now
        if state.progress_ns != self._progress_ns or not silence_counts:
            self._progress_ns, self._progress_at, self._asked_at = state.progress_ns, now, None
            self._paused = False
            if state.stalled_at_ns not in (None, state.progress_ns):
                state.stalled_at_ns, state.recovering = None, True
            return self._look_for_work(now, now_ns) if silence_counts else None
        silent_s = now - self._progress_at
        if self._paused or state.stalled_at_ns is not None or not 0 < self._limit_s() <= silent_s:
            return None
        state.working, self._place = False, (-1, -1)
        if self._asked_at is None:
            self._asked_at, self._assembler.stacks = now, None
            with contextlib.suppress(OSError):
                folder.write_file(self._spool / folder.STACKS_REQUEST, b"")
        if self._assembler.stacks is None and now - self._asked_at < _STACKS_WAIT_S:
            return None
        if self._is_hang():
            state.stalled_at_ns = state.progress_ns
            return self._describe(_STALL, now_ns)
        # The step that it falls in says nothing of the job's pace.
        self._paused = True
        state.current.disturbed |= not state.current.window
        return self._describe(_PAUSE, now_ns)

    def _is_hang(self) -> bool:
        current, stacks = self._state.current, self._assembler.stacks
        numbered = current.explicit and current.number is not None
        on_device = stacks is not None and stacks.awaits_device
        open_ranges = self._state.open_ranges.values()
        on_device |= any(item.label.phase == "jit" for stack in open_ranges for item in stack)
        return numbered or on_device or not current.begun or bool(ranges.holding_up(self._state))

    def _look_for_work(self, now: float, now_ns: int) -> Shipment | None:
        """At half the timeout, so that it is known before the peers report their wait."""
        state = self._state
        if (place := (state.steps_ended, state.collectives)) != self._place:
            self._place, self._placed_at, self._signs, state.working = place, now, 0, False
            return None
        self._signs += 1
        if state.working or not state.collectives or self._signs < _LEAST_SIGNS_OF_WORK:
            return None
        state.working = 0 < self._limit_s() / 2 <= now - self._placed_at
        self._assembler.stacks = None
        return self._describe(_PAUSE, now_ns) if state.working else None

    def _limit_s(self) -> float:
        """Zero where silence is no sign of a hang."""
        state, timeout_s = self._state, self._timeout_s
        has_steps = state.steps_ended or (state.current.number is not None and not state.stepless)
        if state.stopped or state.resting_ns > state.progress_ns or not has_steps or timeout_s == 0:
            return 0
        if timeout_s is None:
            phases = {item.label.phase for stack in state.open_ranges.values() for item in stack}
            patient = not state.pace.usual_ns or phases & {"checkpoint", "compile"}
            least_s = _PATIENT_TIMEOUT_S if patient else _LEAST_TIMEOUT_S
            timeout_s = max(least_s, _USUAL_STEPS * state.pace.usual_ns / 1e9)
        # Between two periods the job is in our hands, or in its own `on_trace_ready`.
        return timeout_s if state.current.begun else timeout_s + _WINDOW_PAUSE_S

    def _describe(self, label: Label, now_ns: int) -> Shipment | None:
        state, current = self._state, self._state.current
        if self._reported_serial != current.serial:
            self._reported_serial, self._reports = current.serial, Counter()
        self._reports[label, state.working] += 1
        if self._reports[label, state.working] > _REPORTS_PER_STEP:
            return None
        step = current if current.number is not None else last_step(state) or current
        period: Period = step.empty_copy()
        period.serial, period.end_ns, period.reason = state.next_serial(), now_ns, "paused"
        if label is _STALL:
            period.reason, period.error = "stalled", "the rank makes no progress"
        stacks = list(state.open_ranges.values())[:_MAX_LISTED]
        for stack in stacks:
            period.ranges += (ranges.cut_short(item, now_ns) for item in stack[-_MAX_LISTED:])
        began_ns = max(state.progress_ns, period.start_ns) + 2
        if state.working:
            worked_ns = int((self._looked_at - self._placed_at) * 1e9)
            began_ns = max(now_ns - worked_ns, period.start_ns + 2)
        attributes = self._attributes(stacks)
        period.ranges.append(RecordedRange(label, current.thread, began_ns, now_ns, 0, attributes))
        return Shipment(f"stall {period.serial}", [period])

    def _attributes(self, stacks: list[list[RecordedRange]]) -> Attributes:
        state, answer = self._state, self._assembler.stacks
        found: dict[str, Value | None] = {
            names.STALL_RANGES: tuple(map(_path_of, stacks)) or None,
            names.STALL_COLLECTIVE: state.last_collective or None,
            names.STALL_COLLECTIVES: state.collectives,
            names.CODE_STACK: answer.text if answer else None,
            names.PAUSE_WORKING: state.working or None,
        }
        return tuple((name, value) for name, value in found.items() if value is not None)


def _path_of(stack: list[RecordedRange]) -> str:
    thread = stack[0].thread
    inner = " > ".join(item.label.name for item in stack[-_MAX_LISTED:])
    return f"{thread.task or thread.thread_name or thread.thread_id}: {inner}"
