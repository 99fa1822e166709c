"""`torch.profiler.profile`, driven by our schedule and shipped by our spool."""

from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from otelprof._core.settings import DEFINITIONS
from otelprof._hooks import profile as plain
from otelprof._hooks.inventory import SessionHooks
from otelprof._hooks.torch.windows import TorchWindows
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """otelprof's settings, and torch's arguments."""
    # A handler of ours brings its settings, and has nothing left to do.
    settings = dict(getattr(options.get("on_trace_ready"), "otelprof_options", {}))
    settings |= {name: value for name, value in options.items() if name in DEFINITIONS}
    return settings, {name: value for name, value in options.items() if name not in DEFINITIONS}


class DrivenProfile(torch.profiler.profile):  # type: ignore[misc]
    """torch's profiler, whose windows a session of ours starts and stops."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        use_cuda: bool | None = None,
        with_stack: bool = False,
        with_modules: bool = False,
        **options: Any,
    ) -> None:
        if use_cuda is not None:
            chosen = torch.profiler.supported_activities() if activities is None else activities
            activities = [activity for activity in chosen if activity != ProfilerActivity.CUDA]
            activities += [ProfilerActivity.CUDA] if use_cuda else []
        # Outside TorchScript, torch learns of modules only from the Python stack.
        super().__init__(activities=activities, with_stack=with_stack or with_modules, **options)
        self.with_modules = bool(with_modules)


class profile(plain.profile, DrivenProfile):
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
        settings, options = split_options({"on_trace_ready": on_trace_ready, **options})
        windows = TorchWindows(self)
        self._session = Session(schedule, settings, SessionHooks(), lambda: windows)
        DrivenProfile.__init__(
            self,
            activities=activities,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
            use_cuda=use_cuda,
            **options,
        )
        self.step_num = self._session.settings.start_step
        if schedule is not None:
            self.schedule, self.record_steps = schedule, True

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
