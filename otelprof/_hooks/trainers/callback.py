"""What the callbacks for Lightning and Hugging Face's `Trainer` have in common."""

from collections.abc import Callable
from typing import Any

from otelprof._core.settings import DEFINITIONS
from otelprof._hooks.loop_session import LoopSession
from otelprof._hooks.torch import record_functions
from otelprof._hooks.torch.loop_windows import LoopWindows
from otelprof._hooks.torch.profiler import profile
from otelprof._record.schedule import Schedule


class TrainerProfiler:
    """Bad options raise here. Until it starts it can be pickled, as spawning trainers need."""

    def __init__(self, schedule: Schedule | None, options: dict[str, Any]) -> None:
        self._schedule, self._options = schedule, {"record_shapes": True, **options}
        self._checked_start_step = profile(schedule=schedule, **self._options).step_num
        self._session: LoopSession | None = None
        self._undo: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_undo": None}

    def start(self, steps_done: int) -> None:
        self.stop()
        options = {**self._options, "start_step": self._checked_start_step or steps_done}
        settings = {name: value for name, value in options.items() if name in DEFINITIONS}
        self._session = session = LoopSession(self._schedule, settings)
        session.use(LoopWindows(session, options))
        self._undo = record_functions.install()
        session.start()
        session.resume()

    def step(self) -> None:
        if self._session is not None:
            self._session.step()

    def pause(self) -> None:
        if self._session is not None:
            self._session.pause()

    def resume(self) -> None:
        if self._session is not None:
            self._session.resume()

    def stop(self, error: BaseException | None = None) -> None:
        session, undo, self._session, self._undo = self._session, self._undo, None, None
        try:
            if session is not None:
                session.stop(error)
        finally:
            if undo is not None:
                undo()
