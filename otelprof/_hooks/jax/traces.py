"""`trace`, `start_trace` and `stop_trace`: JAX's own trace, which is also shipped."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import profiler as jax_profiler

from otelprof._core.guard import guard, ignoring
from otelprof._hooks import inventory
from otelprof._hooks.inventory import SessionHooks
from otelprof._hooks.jax.windows import enter_range, leave_range
from otelprof._hooks.lifetimes import JAX_PROFILER
from otelprof._record.bridge import Bridge
from otelprof._record.current import current
from otelprof._record.session import Session


class _Tap:
    """Stands in for JAX's session, and keeps what it writes.

    The file will not do: its folder may be remote, and ranks on one host overwrite each other's.
    """

    def __init__(self, session: Any, folder_name: str) -> None:
        self._session, self._folder_name = session, folder_name
        self.data: bytes | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def stop(self) -> bytes:
        data: bytes = self._session.stop()
        self.data = data
        return data

    def stop_and_export(self, log_dir: str) -> None:
        if not self._folder_name:
            self._session.export(self.stop(), log_dir)
            return
        # Only this call honours a `session_id`.
        self._session.stop_and_export(log_dir)
        folder = Path(log_dir, "plugins", "profile", self._folder_name)
        with ignoring(OSError):
            self.data = (folder / f"{socket.gethostname()}.xplane.pb").read_bytes()


class _Trace:
    """JAX's own trace, as a guest window of the profiler that is running, or of a new one."""

    def __init__(self) -> None:
        self._tap: _Tap | None = None
        running = current.session
        self._is_ours = not isinstance(running, Session)
        self._session = (
            running if isinstance(running, Session) else Session(None, {}, SessionHooks())
        )

    def begin(self) -> None:
        inventory.hold(self, JAX_PROFILER)
        if self._is_ours:
            self._session.start()
        self._session.open_guest_window(Bridge(enter_range, leave_range))

    def tap(self, options: Any) -> None:
        state = jax_profiler._profile_state
        with guard("following a JAX trace"), state.lock:
            tap = _Tap(state.profile_session, getattr(options, "session_id", ""))
            state.profile_session = self._tap = tap

    def finish(self, error: BaseException | None) -> None:
        inventory.release(self, JAX_PROFILER)
        self._session.close_guest_window(self._save)
        if self._is_ours:
            self._session.stop(error)

    def _save(self, path: Path) -> None:
        if self._tap is None or self._tap.data is None:
            raise RuntimeError("JAX's trace was not stopped, or its file was not found")
        path.write_bytes(self._tap.data)


_running: list[_Trace] = []


def start_trace(
    log_dir: os.PathLike[str] | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: Any = None,
) -> None:
    """`jax.profiler.start_trace`. Settings come from `OTELPROF_*` and `OTEL_*` variables."""
    arguments = (log_dir, create_perfetto_link, create_perfetto_trace, profiler_options)
    if jax_profiler._profile_state.profile_session is not None:
        jax.profiler.start_trace(*arguments)  # It raises JAX's own error.
    _finish(None)  # JAX's own `stop_trace` may have ended the last one.
    trace = _Trace()
    _running.append(trace)
    # Ours starts first and stops last, which keeps its work out of the user's profile.
    trace.begin()
    try:
        jax.profiler.start_trace(*arguments)
    except BaseException as error:
        _finish(error)
        raise
    trace.tap(profiler_options)


def _finish(error: BaseException | None) -> None:
    if _running:
        _running.pop().finish(error)


def _stop(error: BaseException | None) -> None:
    try:
        jax.profiler.stop_trace()
    finally:
        _finish(error)


def stop_trace() -> None:
    """`jax.profiler.stop_trace`. It then waits for delivery, up to `shutdown_timeout_s`."""
    _stop(None)


@contextlib.contextmanager
def trace(
    log_dir: os.PathLike[str] | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: Any = None,
) -> Iterator[None]:
    """`jax.profiler.trace`, with each step also shipped as an OpenTelemetry trace."""
    start_trace(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options)
    try:
        yield
    except BaseException as error:
        _stop(error)
        raise
    _stop(None)
