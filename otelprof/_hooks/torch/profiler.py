"""`torch.profiler.profile`, driven by our schedule and shipped by our spool."""

from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from otelprof._core.settings import DEFINITIONS
from otelprof._hooks import profile as _profile
from otelprof._hooks import surroundings
from otelprof._hooks.torch import neighbours
from otelprof._hooks.torch.export import allow_repeated_export
from otelprof._hooks.torch.windows import TorchWindows
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session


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
        self._session = Session(schedule, settings, surroundings, TorchWindows(self))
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
