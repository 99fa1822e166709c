"""`torch.profiler.profile`, driven by our schedule and shipped by our spool."""

from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from otelprof import _profile, _surroundings
from otelprof._guard import warn_once
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session
from otelprof._settings import DEFINITIONS
from otelprof._torch import neighbours
from otelprof._torch.export import allow_repeated_export


def enter_range(name: str) -> Any:
    # Unlike `record_function`, this goes round the dispatcher: cheaper, and unseen by its modes.
    return torch.autograd._record_function_with_args_enter(name)


def leave_range(handle: Any) -> None:
    torch.autograd._record_function_with_args_exit(handle)


class _TorchWindows:
    """The `Framework` for torch."""

    def __init__(self, owner: "profile") -> None:
        self._owner = owner

    enter = staticmethod(enter_range)
    leave = staticmethod(leave_range)

    def enter_step(self, number: int) -> Any:
        return enter_range(f"ProfilerStep#{number}")

    def prepare(self) -> None:
        owner = self._owner
        neighbours.end_our_window()
        if neighbours.another_is_running():
            raise RuntimeError("another torch profiler is running")
        if not getattr(owner, "acc_events", False):
            owner.profiler = None  # Or torch warns that the last window's events are cleared.
        owner.prepare_trace()
        neighbours.claim(owner._session.give_way)

    def start(self) -> None:
        self._owner.start_trace()

    def stop(self) -> None:
        neighbours.release()
        cut_short = getattr(torch.autograd, "_is_kineto_stopped", bool)
        if getattr(self._owner, "use_device", None) and cut_short():
            warn_once(
                "device-stopped", "torch's device buffers filled up, so a window lacks kernels"
            )
        self._owner.stop_trace()

    def hand_to_user(self) -> None:
        if self._owner.on_trace_ready:
            self._owner.on_trace_ready(self._owner)

    def save(self, path: Path) -> None:
        self._owner.export_chrome_trace(str(path))


def _with_cuda(activities: Iterable[Any] | None, use_cuda: bool | None) -> Iterable[Any] | None:
    if use_cuda is None:
        return activities
    chosen = torch.profiler.supported_activities() if activities is None else activities
    others = [activity for activity in chosen if activity != ProfilerActivity.CUDA]
    return [*others, ProfilerActivity.CUDA] if use_cuda else others


class profile(_profile.profile, torch.profiler.profile):  # type: ignore[misc]
    """`torch.profiler.profile`, with each step also shipped as an OpenTelemetry trace.

    Takes all of torch's arguments, `use_cuda`, and otelprof's settings. A window with
    `record_shapes` pauses the job about four times as long as one without.
    """

    profiler: Any

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        schedule: Schedule | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        use_cuda: bool | None = None,
        **options: Any,
    ) -> None:
        settings = {name: options.pop(name) for name in DEFINITIONS if name in options}
        # A handler of ours brings its settings, and has nothing left to do.
        settings = {**getattr(on_trace_ready, "otelprof_options", {}), **settings}
        self._session = Session(schedule, settings, _surroundings, _TorchWindows(self))
        torch.profiler.profile.__init__(
            self,
            activities=_with_cuda(activities, use_cuda),
            on_trace_ready=on_trace_ready,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            # Outside TorchScript, torch learns of modules only from the Python stack.
            with_stack=with_stack or with_modules,
            with_flops=with_flops,
            **options,
        )
        self.with_modules = bool(with_modules)
        self.step_num = self._session.settings.start_step
        if schedule is not None:
            self.schedule, self.record_steps = schedule, True
        allow_repeated_export()
        neighbours.watch_for_others()

    def __setattr__(self, name: str, value: object) -> None:
        # torch's constructor sets this, which our session owns.
        if name != "current_action":
            super().__setattr__(name, value)

    @property
    def current_action(self) -> Any:
        return torch.profiler.ProfilerAction[self._session.action.name]

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._session.stop(error)
        finally:
            torch.profiler.profile.__exit__(self, kind, error, traceback)
