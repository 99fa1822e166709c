"""What the callbacks for Lightning and Hugging Face's `Trainer` have in common."""

from typing import Any

from otelprof._hooks.inventory import SessionHooks
from otelprof._hooks.lifetimes import LOOP
from otelprof._hooks.torch.loop_windows import LoopWindows
from otelprof._hooks.torch.profiler import profile, split_options
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session


class TrainerProfiler:
    """Bad options raise here. Until it starts it can be pickled, as spawning trainers need."""

    def __init__(self, schedule: Schedule | None, options: dict[str, Any]) -> None:
        self._schedule, self._options = schedule, {"record_shapes": True, **options}
        self._checked_start_step = profile(schedule=schedule, **self._options).step_num
        self._session: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def start(self, first_step: int) -> None:
        self.stop()
        settings, torch_options = split_options(self._options)
        settings["start_step"] = self._checked_start_step or first_step
        windows = LoopWindows(torch_options)
        self._session = Session(self._schedule, settings, SessionHooks(LOOP), lambda: windows)
        self._session.start(paused=True)
        self._session.resume()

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
        session, self._session = self._session, None
        if session is not None:
            session.stop(error)
