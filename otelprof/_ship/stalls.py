"""Notices that a rank makes no progress, and describes the hang while it lasts."""

import contextlib
import time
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
_STALL = Label("stall", "stall")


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
        self._reports = (-1, 0)

    def look(self, now_ns: int, silence_counts: bool) -> Shipment | None:
        """Call this after each read. `now_ns` is on the job's clock."""
        state, now = self._state, time.monotonic()
        # If we were suspended, then most likely so was the job.
        if now - self._looked_at > _SUSPENDED_AFTER_S:
            self._progress_at += now - self._looked_at
        self._looked_at = now
        if state.progress_ns != self._progress_ns or not silence_counts:
            self._progress_ns, self._progress_at, self._asked_at = state.progress_ns, now, None
            if state.stalled_at_ns not in (None, state.progress_ns):
                state.stalled_at_ns, state.recovering = None, True
            return None
        silent_s = now - self._progress_at
        if state.stalled_at_ns is not None or not 0 < self._limit_s() <= silent_s:
            return None
        if self._asked_at is None:
            self._asked_at, self._assembler.stacks = now, None
            with contextlib.suppress(OSError):
                folder.write_file(self._spool / folder.STACKS_REQUEST, b"")
        if self._assembler.stacks is None and now - self._asked_at < _STACKS_WAIT_S:
            return None
        state.stalled_at_ns = state.progress_ns
        serial, count = self._reports
        count = count + 1 if serial == state.current.serial else 1
        self._reports = (state.current.serial, count)
        return self._describe(now_ns) if count <= _REPORTS_PER_STEP else None

    def _limit_s(self) -> float:
        """Zero where silence is no sign of a hang."""
        state, timeout_s = self._state, self._timeout_s
        has_steps = state.steps_ended or (state.current.number is not None and not state.stepless)
        if state.stopped or not has_steps or timeout_s == 0:
            return 0
        if timeout_s is None:
            phases = {item.label.phase for stack in state.open_ranges.values() for item in stack}
            patient = not state.pace.usual_ns or phases & {"checkpoint", "compile"}
            least_s = _PATIENT_TIMEOUT_S if patient else _LEAST_TIMEOUT_S
            timeout_s = max(least_s, _USUAL_STEPS * state.pace.usual_ns / 1e9)
        # Between two periods the job is in our hands, or in its own `on_trace_ready`.
        return timeout_s if state.current.begun else timeout_s + _WINDOW_PAUSE_S

    def _describe(self, now_ns: int) -> Shipment:
        state, current = self._state, self._state.current
        step = current if current.number is not None else last_step(state) or current
        period: Period = step.empty_copy()
        period.serial, period.end_ns, period.reason = state.next_serial(), now_ns, "stalled"
        period.error = "the rank makes no progress"
        stacks = list(state.open_ranges.values())[:_MAX_LISTED]
        for stack in stacks:
            period.ranges += (ranges.cut_short(item, now_ns) for item in stack[-_MAX_LISTED:])
        began_ns = max(state.progress_ns, period.start_ns) + 2
        attributes = self._attributes(stacks)
        period.ranges.append(RecordedRange(_STALL, current.thread, began_ns, now_ns, 0, attributes))
        return Shipment(f"stall {period.serial}", [period])

    def _attributes(self, stacks: list[list[RecordedRange]]) -> Attributes:
        state = self._state
        found: dict[str, Value | None] = {
            names.STALL_RANGES: tuple(map(_path_of, stacks)) or None,
            names.STALL_COLLECTIVE: state.last_collective or None,
            names.STALL_COLLECTIVES: state.collectives,
            names.CODE_STACK: self._assembler.stacks,
        }
        return tuple((name, value) for name, value in found.items() if value is not None)


def _path_of(stack: list[RecordedRange]) -> str:
    thread = stack[0].thread
    inner = " > ".join(item.label.name for item in stack[-_MAX_LISTED:])
    return f"{thread.task or thread.thread_name or thread.thread_id}: {inner}"
