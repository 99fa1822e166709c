"""The boundaries between steps: what is recorded at each, and the schedule's transition."""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic_ns

from msgspec.structs import replace

from otelprof._core import attributes as names
from otelprof._core.guard import guard, pass_on_if_signalled, warn, warn_once
from otelprof._core.settings import Settings
from otelprof._core.threads import new_reentrant_lock
from otelprof._record import gc_hook
from otelprof._record.annotations import break_callbacks, step_callbacks
from otelprof._record.current import current
from otelprof._record.failures import failure_of
from otelprof._record.framework import Framework
from otelprof._record.overhead import Overhead
from otelprof._record.plan import IDLE, Decision, Plan
from otelprof._record.recording import Recording
from otelprof._record.schedule import (
    NONE,
    RECORD,
    RECORD_AND_SAVE,
    ProfilerAction,
    Schedule,
    backoff_schedule,
)
from otelprof._record.tables import lane_number, thread_lane
from otelprof._record.values import whole_number
from otelprof._record.window import Windows
from otelprof._spool.records import (
    HEAD_BYTES,
    NEXT_STEP,
    TIME_SHIFT,
    WORD_SHIFT,
    Annotated,
    Began,
    Ended,
    Note,
)

# How long steps go by short records. A full one brings the wall clock up to date.
_SHORT_RECORDS_NS = 5 * 10**9
# That many steps cannot take a number from here past the 32 bits that it has.
_SHORT_NUMBERS = 1 << 31


class Stepping(ABC):
    """Time is a series of periods. Each is a step, or work outside any step."""

    def __init__(
        self, schedule: Schedule | None, settings: Settings, framework: Framework | None
    ) -> None:
        self.settings = settings
        self.step_num = self.settings.start_step
        self.running = False
        self._framework = framework
        self._plan = Plan(schedule, self.settings, framework is not None)
        self._decision = self._plan.decide(self.step_num, 0, 0)
        self._recording: Recording | None = None
        # The context manager of the numbered step that is open.
        self._opener: Callable[[], object] = lambda: None
        self._windows = self._new_windows()
        # Until then, this step number may end in a short record.
        self._short_until_ns = self._short_number = self._idle_until = 0
        self._steps_done = self._began_ns = 0
        self._last_number: int | None = None
        # One boundary at a time, whichever threads or handlers call.
        self._stepping = new_reentrant_lock()
        self._crossing = False

    @property
    def action(self) -> ProfilerAction:
        return RECORD if self._plan.schedule is None else self._decision.action

    @property
    def numbers_own_steps(self) -> bool:
        """The loop has used `begin_step`, so `step` no longer counts."""
        return self._explicit

    @property
    def windows(self) -> Windows:
        return self._windows

    @property
    def lap(self) -> int:
        """Tells the running step from others of its number."""
        return self._lap_of(self.step_num)

    def step(self, samples: int | None = None, tokens: int | None = None) -> None:
        """From one idle step to the next, as nearly all are, this takes no lock."""
        if samples is not None or tokens is not None:
            self._at_boundary(self._count, samples, tokens)
        number, recording, now = self.step_num, self._recording, monotonic_ns()
        idle = (
            number == self._short_number
            and number + 1 < self._idle_until
            and now < self._short_until_ns
            and thread_lane.ident == current.stepping_thread
            and thread_lane.inside is None
            and not gc_hook.waiting
        )
        for _, work in step_callbacks:
            if work is None or work:
                idle = False
        if recording is None or not idle or recording.capture is not None or recording.inherited:
            if not self._at_boundary(self._step_unless_idle) or recording is None:
                return
            now = monotonic_ns()
        record = (now << TIME_SHIFT | number << WORD_SHIFT | NEXT_STEP).to_bytes(
            HEAD_BYTES, "little"
        )
        # No call comes between this test and the write, so neither does a thread or a signal.
        if number == self._short_number and self._short_until_ns and not self._crossing:
            before = self._last_number, self._began_ns
            self.step_num = self._short_number = number + 1
            self._last_number, self._began_ns = number, now
            self._steps_done += 1
            try:
                recording.journal.write(record)
                return
            except ValueError as full:
                pass_on_if_signalled(full)
            self.step_num = self._short_number = number
            self._last_number, self._began_ns = before
            self._steps_done -= 1
        self._at_boundary(self._step_in_full, IDLE if number == self.step_num else None)

    def begin_step(self, number: int, opener: object) -> bool:
        """Begin a step that the loop numbers itself. False if one is open already.

        A signal's exception can keep an `opener` from ending its step, which then ends with it.
        """
        return bool(self._at_boundary(self._begin_step, number, weakref.ref(opener)))

    def end_step(self, error: BaseException | None = None) -> None:
        self._at_boundary(self._end_step, error)

    @abstractmethod
    def _look_again(self) -> None:
        """Called as the first step ends, when the job has set itself up."""

    def _new_windows(self) -> Windows:
        return Windows(self._framework, self._recording, self.settings, self._at_boundary)

    def _start_afresh(self, recording: Recording | None) -> None:
        self._explicit = self._in_step = self._was_profiled = self._identified = False
        self._follows_step = False
        self._steps_done = self._lap = self._began_ns = 0
        # The steps done and the time, at the last full record of a beginning.
        self._last_full = 0, 0
        self._last_number = None
        self._overhead: Overhead | None = Overhead()
        self._recording = recording
        self._windows = self._new_windows()

    def _at_boundary(self, cross: Callable[..., object], *args: object) -> object:
        """Cross from one period to the next. A call from inside another crossing does nothing."""
        if not self.running or (self._recording is not None and self._recording.inherited):
            return None
        outcome = None
        # Written so that a signal's exception, wherever it comes, leaves nothing held.
        with self._stepping:
            if self._crossing:
                return None
            try:
                self._crossing = True
                outcome = cross(*args)
            except BaseException:
                # `guard` costs three calls, so what runs in every step enters it only to fail.
                with guard("ending or beginning a step"):
                    self._windows.recover()
                    raise
            finally:
                self._crossing = False
                if not self.running:
                    # Stopped halfway, by a handler or a thread. The rest may have begun a window.
                    self._windows.release()
        if self._windows.user_error is not None:
            self._raise_user_error()
        return outcome

    def _step_unless_idle(self) -> bool:
        """True if all is done for a short record, which is then left to the caller."""
        if self._explicit:
            return False
        number, decision = self.step_num, None
        short = (
            number == self._short_number
            and monotonic_ns() < self._short_until_ns
            and thread_lane.ident == current.stepping_thread
        )
        self._call_step_hooks(all_of_them=not short)
        if short and self._recording is not None and thread_lane.inside is None:
            if number + 1 >= self._idle_until or self._recording.capture is not None:
                decision = self._decide(number + 1, self._steps_done + 1)
                self._idle_until = self._plan.idle_until(number + 2)
            if decision is None or decision is IDLE:
                if gc_hook.waiting:
                    gc_hook.flush()
                return True
        self._step_in_full(decision)
        return False

    def _step_in_full(self, decision: Decision | None) -> None:
        number = self.step_num
        self._begin(number + 1, self._end(number), decision)

    def _begin_step(self, number: int, opener: Callable[[], object]) -> bool:
        if self._explicit and self._in_step:
            if self._opener() is not None:
                return False
            self._end_step(None)
        self._opener = opener
        if not self._explicit and self._windows.action is RECORD_AND_SAVE:
            # The step that `start` assumed never was, so its window is not over.
            self._windows.action = RECORD
        self._explicit = True
        self._begin(number, self._end(None))
        return True

    def _end_step(self, error: BaseException | None) -> None:
        if self._explicit and self._in_step:
            self._call_step_hooks()
            self._begin(None, self._end(self.step_num, error))

    def _raise_user_error(self) -> None:
        error, self._windows.user_error = self._windows.user_error, None
        if error is not None:
            raise error

    def _note(self, note: Note, time_ns: int = 0, spans: int = 0) -> None:
        if self._recording is not None:
            self._recording.journal.note(note, time_ns, spans)

    def _count(self, samples: object, tokens: object) -> None:
        for name, value in ((names.SAMPLES, samples), (names.TOKENS, tokens)):
            if (count := whole_number(value)) is not None:
                self._note(Annotated(((name, count),)))
            elif value is not None:
                warn_once(name, "step() takes counts as Python or NumPy numbers, so one is ignored")

    def _lap_of(self, number: int | None) -> int:
        last = self._last_number
        return self._lap + (number is not None and last is not None and number <= last)

    def _call_step_hooks(self, all_of_them: bool = True) -> None:
        if current.session is self:
            for callback, work in step_callbacks[:]:
                try:
                    if all_of_them or work is None or work:
                        callback()
                except Exception:
                    with guard("a step hook"):
                        raise

    def _end(self, number: int | None, error: BaseException | None = None) -> int:
        """End the current period, as step `number` or as work outside any step."""
        self._short_until_ns = self._idle_until = 0
        if number is not None:
            thread_lane.inside = None  # Left set if a signal's exception cut a phase's end short.
        if self._windows.number:
            self._windows.leave_step()
        now = monotonic_ns()
        self._lap = self._lap_of(number)
        self._in_step, self._follows_step = False, number is not None
        if not self._identified and (number is not None or not self.running):
            self._identified = True
            self._look_again()
        failure = None if error is None else failure_of(error)
        gc_hook.flush()
        self._note(Ended(number, self._lap, failure), now, spans=int(number is not None))
        if number is not None:
            # The first step is start-up, and says nothing about the usual pace.
            if self._overhead is not None and self._steps_done:
                steps_then, then_ns = self._last_full
                steps = self._steps_done - steps_then + 1
                self._overhead.add_steps(steps, now - then_ns, self._decision.profiled)
            self._last_number = number
            self._steps_done += 1
            self._was_profiled = self._decision.profiled
        return now

    def _decide(self, number: int | None, steps_done: int) -> Decision:
        if number is None:
            # Between explicit steps, things stay as they are until a window ends.
            if self._decision.action is not RECORD_AND_SAVE:
                return self._decision
            return Decision(ships=self._plan.schedule is None)
        recording, rank = self._recording, 0
        if recording is not None:
            rank = recording.identified.identity.rank
            capture = recording.capture
            if capture is not None and self._plan.accept(capture, number, steps_done):
                recording.capture = None
        return self._plan.decide(number, steps_done, rank)

    def _begin(self, number: int | None, ended_ns: int, decision: Decision | None = None) -> None:
        """Make the schedule's transition, and begin a step or the time between two."""
        before, windows = self._decision, self._windows
        decision = decision or self._decide(number, self._steps_done)
        self._decision, self._in_step = decision, number is not None
        if number is not None:
            self.step_num = number
        if current.session is self:
            current.stepping_thread = thread_lane.ident
        windows.for_user = not before.captured
        windows.asked_for = decision.captured or self._plan.schedule is not backoff_schedule
        closing = windows.action is RECORD_AND_SAVE
        moved = False
        if not (windows.action is NONE and decision.action is NONE):
            moved = windows.move_to(decision.action, complain=not self._explicit)
        self._began_ns = now = monotonic_ns() if moved or self._steps_done < 2 else ended_ns
        self._last_full = self._steps_done, now
        paused_ns = now - ended_ns if moved and self._framework is not None else 0
        self._began = began = Began(
            number,
            self._lap_of(number),
            lane_number(),
            time.time_ns() - monotonic_ns(),
            decision.ships,
            windows.number,
            decision.captured and self._plan.schedule is not None,
            decision.profiled or self._was_profiled,
            paused_ns,
            self._explicit,
            current.session is self and bool(current.timed_devices),
        )
        if paused_ns and self._overhead is not None:
            self._overhead.add_pause(paused_ns)
        if closing and not before.captured and self._framework is not None:
            self._after_window()
        if self._recording is not None:
            self._recording.period = self._period
            gc_hook.flush()
            self._recording.journal.note(began, now)
            settled = self._steps_done > 1 and began.lap == self._lap and not self._explicit
            if decision is IDLE and settled and number is not None and 0 < number < _SHORT_NUMBERS:
                self._short_number = number
                self._short_until_ns = 0 if began.disturbed else now + _SHORT_RECORDS_NS
        if number is not None and (moved or not self._follows_step) and current.session is self:
            for callback in break_callbacks:
                callback()
        if number is not None and windows.number:
            windows.enter_step(number)

    def _period(self) -> tuple[Began, int]:
        number = self._short_number if self._short_until_ns else self._began.number
        return replace(self._began, number=number), self._began_ns

    def _after_window(self) -> None:
        if self._plan.schedule is None:
            warn(
                f"with no schedule, the framework's profiler stops after {self._steps_done} steps, "
                "as its memory grows with each. Steps and ranges go on. Pass a schedule, or "
                "max_window_steps=None"
            )
        # One window shows no pace of windows, and the default schedule thins out by itself.
        elif self._windows.count > 1 and self._plan.schedule is not backoff_schedule:
            advice = self._overhead and self._overhead.advice(self._windows.count)
            if advice:
                warn(advice)
                self._overhead = None
