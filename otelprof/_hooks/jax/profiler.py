"""`profile`: JAX's profiler, driven by our schedule and shipped by our spool."""

import os
from typing import Any

import jax
from typing_extensions import Unpack

from otelprof._core.errors import UsageError
from otelprof._core.settings import Options
from otelprof._hooks import profile as plain
from otelprof._hooks.inventory import SessionHooks
from otelprof._hooks.jax.windows import JaxWindows
from otelprof._hooks.lifetimes import JAX_PROFILER
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session


class profile(plain.profile):
    """Take windows with JAX's profiler on a schedule, and ship each step as a trace.

    `step()` or a `StepTraceAnnotation` advances the schedule. With a `log_dir`, each window is also
    written there as `jax.profiler.trace` would. `profiler_options` are JAX's; without them, Python
    calls are not traced. The other arguments are otelprof's settings.
    """

    def __init__(
        self,
        *,
        schedule: Schedule | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        profiler_options: Any = None,
        **settings: Unpack[Options],
    ) -> None:
        if profiler_options is not None and not isinstance(
            profiler_options, jax.profiler.ProfileOptions
        ):
            raise UsageError(
                f"profiler_options={profiler_options!r}: expected a jax.profiler.ProfileOptions"
            )
        windows = JaxWindows(log_dir, profiler_options)
        self._session = Session(schedule, settings, SessionHooks(JAX_PROFILER), lambda: windows)
