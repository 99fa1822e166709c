"""XLA's profiler as the `Framework` of a schedule."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax._src.lib import _profiler as xla

from otelprof._core.guard import guard, warn_once
from otelprof._hooks.jax import backend
from otelprof._hooks.jax.pending import await_dispatched
from otelprof._hooks.patching import Patches
from otelprof._read.xplane.marker import STEP_MARKER
from otelprof._record.context import resident_bytes
from otelprof._record.current import current
from otelprof._record.framework import Framework
from otelprof._record.kernels import other_tool
from otelprof._record.ranges import describe

_XlaSession = xla.ProfilerSession
_JaxAnnotation = jax.profiler.TraceAnnotation
_LONGEST_WAIT_S = 30.0
# The stop takes about this many times what the recording took.
_GROWTH_AT_STOP = 2


def enter_range(name: str, /, **keywords: object) -> Any:
    return _JaxAnnotation(name, **keywords).__enter__()


def leave_range(handle: Any) -> None:
    if handle is not None:
        handle.__exit__(None, None, None)


def _describing_keywords(method: Callable[..., None]) -> Callable[..., None]:
    """XLA prints each keyword while it records, which waits for an array or raises if it is gone.

    The job's own trace would do that without us. A window of ours must not.
    """

    def call(*args: Any, **keywords: Any) -> None:
        method(*args, **(dict(describe(None, keywords)) if keywords else keywords))

    return call


def _options_like(given: Any) -> Any:
    options = jax.profiler.ProfileOptions()
    if given is None:
        # It hooks every Python call, which slows the steps that are being measured.
        options.python_tracer_level = 0
    else:
        for name, member in vars(xla.ProfileOptions).items():
            if isinstance(member, property) and member.fset is not None:
                setattr(options, name, getattr(given, name))
    if hasattr(options, "raise_error_on_start_failure"):
        options.raise_error_on_start_failure = True
    return options


def _finish_dispatched_work() -> None:
    """The host runs ahead. Without this, a window would end before its own ops have run."""
    session = current.session
    leaving = session is not None and not session.running
    seconds = session.settings.shutdown_timeout_s / 2 if session and leaving else _LONGEST_WAIT_S
    with guard("waiting for dispatched work"):
        if not await_dispatched(seconds):
            warn_once(
                "jax-late",
                f"JAX's dispatched work was not done after {seconds:g} s, so a window lacks ops",
            )


class JaxWindows(Framework):
    """Takes windows with a session of its own, since `start_trace` would start the backend."""

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, options: Any = None) -> None:
        self._log_dir = None if log_dir is None else os.fspath(log_dir)
        self._options = _options_like(options)
        self._patches = Patches()
        self._session: Any = None
        self._stopped: tuple[Any, bytes] | None = None
        self._began_before_backend = self._kernels = False
        self._resident_before = 0

    def has_gpu(self) -> bool:
        return backend.has_gpu()

    def kernel_hazard(self) -> str | None:
        return other_tool()

    def prepare(self, kernels: bool) -> bool:
        """XLA's profiler has no warm-up of its own, and on a GPU always attaches CUPTI."""
        self._stopped, self._kernels = None, kernels
        return kernels or not self.has_gpu()

    def added_bytes(self) -> int:
        """Nothing counts XLA's events, and the job's own arrays on the host count here too."""
        return (resident_bytes() - self._resident_before) * _GROWTH_AT_STOP

    def abandon(self) -> Callable[[], None]:
        self._close()
        return lambda: None

    def forget(self) -> None:
        """XLA's recorder cannot be stopped here, but a forked child feeds it only annotations."""
        for method in ("__init__", "set_metadata", "__exit__"):
            setattr(_JaxAnnotation, method, lambda *args, **keywords: None)
        _JaxAnnotation.__enter__ = lambda annotation: annotation

    def start(self) -> None:
        self._resident_before = resident_bytes()
        self._open()
        # `start_trace` and profile-guided compilation both come here, however they were imported.
        self._patches = Patches()
        self._patches.replace(xla, "ProfilerSession", self._give_way)
        for method in ("__init__", "set_metadata"):
            self._patches.wrap(_JaxAnnotation, method, _describing_keywords)

    def stop(self) -> None:
        try:
            if self._session is not None:
                _finish_dispatched_work()
        finally:
            self._stopped = self._close()
        if self._stopped is None:
            raise RuntimeError("it gave way to the job's own profiler")

    def hand_to_user(self) -> None:
        if self._log_dir is not None and self._stopped is not None:
            session, data = self._stopped
            try:
                session.export(data, self._log_dir)
            except RuntimeError as error:
                warn_once("jax-log-dir", f"a window was not written to {self._log_dir}: {error}")

    def save(self, path: Path) -> None:
        stopped, self._stopped = self._stopped, None
        if stopped is not None:
            path.write_bytes(stopped[1])

    def enter_step(self, number: int) -> Any:
        if self._session is not None and self._began_before_backend and backend.started():
            self._began_before_backend = False
            # An accelerator's tracer comes with the backend, so this session has none.
            if backend.has_accelerator() and (self._kernels or not self.has_gpu()):
                earlier, self._session = self._session, None
                earlier.stop()
                self._open()
        return self.enter(STEP_MARKER, _r=1, step_num=number)

    def enter(self, name: str, **keywords: object) -> Any:
        return None if self._session is None else enter_range(name, **keywords)

    leave = staticmethod(leave_range)

    def _open(self) -> None:
        self._began_before_backend = not backend.started()
        try:
            self._session = _XlaSession(self._options)
        except RuntimeError as error:
            if "ALREADY_EXISTS" in str(error):
                raise RuntimeError("another JAX trace or capture is running") from None
            raise

    def _close(self) -> tuple[Any, bytes] | None:
        session, self._session = self._session, None
        self._patches.undo()
        return None if session is None else (session, session.stop())

    def _give_way(self, *args: Any, **kwargs: Any) -> Any:
        with guard("giving way to another profiler"):
            self._close()
        return _XlaSession(*args, **kwargs)
