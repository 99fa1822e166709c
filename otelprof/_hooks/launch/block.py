"""`otelprof.run`, for a process that the command cannot start."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from typing_extensions import Unpack

from otelprof._core.settings import Options, sdk_disabled
from otelprof._hooks.launch.job import Job, Orders, stop_following
from otelprof._hooks.lifetimes import RUN
from otelprof._record.current import current
from otelprof._record.schedule import backoff_schedule

_Function = TypeVar("_Function", bound=Callable[..., Any])


class run:
    """Record a block or a function as `otelprof run` records a script. Takes every setting.

    It must begin before the optimizer is made. Under the command, the command's settings hold.
    """

    def __init__(self, **settings: Unpack[Options]) -> None:
        self._orders = Orders(backoff_schedule, dict(settings), {"record_shapes": True})
        self._jobs: list[Job | None] = []

    def __enter__(self) -> None:
        current.wake()
        job = None if RUN.holders or sdk_disabled() else Job(self._orders)
        self._jobs.append(job)
        if job is not None:
            job.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (job := self._jobs.pop()) is not None:
            job.finish(error)
            stop_following()

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(_Function, recorded)
