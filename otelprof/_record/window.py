"""Takes a framework's profiler through the schedule's transitions."""

from pathlib import Path
from typing import Any, Protocol

from otelprof._guard import guard, raised_by_signal, warn_once
from otelprof._record.bridge import Bridge
from otelprof._record.current import current
from otelprof._record.recording import Recording
from otelprof._record.schedule import NONE, TRANSITIONS, Move, ProfilerAction
from otelprof._record.values import text
from otelprof._spool.records import WindowClosed


class Framework(Protocol):
    """A framework's profiler. If a call raises, that window ships from the journal alone."""

    def prepare(self) -> None: ...

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def hand_to_user(self) -> None:
        """Run the user's own handler for a stopped window. Its exceptions reach the user."""

    def save(self, path: Path) -> None:
        """Write the stopped window to `path`, in a format that `read_profile` knows."""

    def enter_step(self, number: int) -> Any:
        """Begin a step's marker, and return a handle for `leave`."""

    def enter(self, name: str, /) -> Any: ...

    def leave(self, handle: Any) -> None: ...


class Windows:
    """With no framework, a window is only a batch of steps."""

    def __init__(self, framework: Framework | None, recording: Recording | None) -> None:
        self._framework, self._recording = framework, recording
        self.action = NONE
        # The window that is recording, or 0.
        self.number = 0
        self.count = 0
        # Whether the user's handler gets this window. It never asked for a captured one.
        self.for_user = True
        # What a handler of the user's raised, for the caller to raise after the transition.
        self.user_error: BaseException | None = None
        self._prepared = self._started = False
        self._loss: str | None = None
        self._bridge: Bridge | None = None
        self._step_handle: Any = None

    def move_to(self, action: ProfilerAction | None, complain: bool = True) -> bool:
        """Returns whether there was anything to do."""
        previous, self.action = self.action, action or NONE
        moves = TRANSITIONS[previous, action]
        for move in moves:
            if move != "warn":
                self._make(move, saves="save" in moves)
            elif complain:
                warn_once(
                    "schedule",
                    f"the schedule goes from {previous.name} to {self.action.name}, so that window "
                    "is not saved. End each window with RECORD_AND_SAVE",
                )
        return bool(moves)

    def enter_step(self, number: int) -> None:
        if self._started and self._framework is not None:
            with guard("marking a step"):
                self._step_handle = self._framework.enter_step(number)

    def leave_step(self) -> None:
        if self._step_handle is not None and self._framework is not None:
            handle, self._step_handle = self._step_handle, None
            with guard("marking a step"):
                self._framework.leave(handle)

    def give_way(self) -> None:
        """Let go of the framework's profiler, because the user's own is about to start."""
        if self.release():
            self._lose("it gave way to the job's own profiler")

    def release(self) -> bool:
        """Stop the framework's profiler and save nothing. False if it was off."""
        if not self._prepared:
            return False
        self._start()
        self._stop()
        return True

    def _make(self, move: Move, saves: bool) -> None:
        if move == "prepare":
            self._loss = None
            self._prepared = self._call("prepare")
        elif move == "start":
            self.count += 1
            self.number = self.count
            self._start()
        elif move == "stop":
            self._stop()
            if not saves:
                self._close(saved=False)
        else:
            self._close(saved=True)

    def _call(self, method: str) -> bool:
        if self._framework is None:
            return False
        try:
            getattr(self._framework, method)()
        except Exception as error:
            self._lose(str(error) or repr(error))
            if raised_by_signal(error):
                self.user_error = error
            return False
        return True

    def _lose(self, why: str) -> None:
        self._loss = text(f"the framework's profiler did not record: {why}")
        warn_once("window", f"a window has steps and ranges but no operators, because {self._loss}")

    def _start(self) -> None:
        if self._prepared and not self._started and self._framework is not None:
            self._prepared = self._started = self._call("start")
            if self._started:
                current.bridge = self._bridge = Bridge(self._framework.enter, self._framework.leave)

    def _stop(self) -> None:
        if self._bridge is not None:
            if current.bridge is self._bridge:
                current.bridge = None
            self._bridge.close()
            self._bridge = None
        self.leave_step()
        if self._started:
            self._call("stop")
        elif self._framework is not None and self._loss is None:
            self._loss = "the framework's profiler was not prepared"
        self._prepared = self._started = False

    def _close(self, saved: bool) -> None:
        number, self.number = self.number, 0
        framework = self._framework if saved and self._loss is None else None
        if framework is not None and self.for_user:
            # The user goes first, so that a full spool can never cost them their own file.
            try:
                framework.hand_to_user()
            except BaseException as error:
                self.user_error = error
        if self._recording is None:
            return
        if framework is not None:
            self._recording.save_window(number, framework.save)
        else:
            self._recording.journal.note(WindowClosed(number, loss=self._loss if saved else None))
