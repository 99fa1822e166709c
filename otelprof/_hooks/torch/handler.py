"""`otlp_trace_handler`: ships the windows of a stock `torch.profiler.profile`.

A handler hears only of a window's end. Hooks tell us of its start, and of the profiler's end.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from typing_extensions import Unpack

from otelprof._core.guard import guard
from otelprof._core.settings import Options
from otelprof._hooks import inventory
from otelprof._hooks.lifetimes import TRACE_HANDLER
from otelprof._hooks.patching import Patch
from otelprof._hooks.torch.export import save_window
from otelprof._hooks.torch.profiler import DrivenProfile
from otelprof._hooks.torch.windows import enter_range, leave_range
from otelprof._record.bridge import Bridge
from otelprof._record.session import Session, checked_settings

_SESSIONS, _STOPPED = "_otelprof_sessions", "_otelprof_stopped"

_handlers: "weakref.WeakValueDictionary[int, _Handler]" = weakref.WeakValueDictionary()


class _Handler:
    def __init__(self, options: Options) -> None:
        self.otelprof_options = options
        self._settings = checked_settings(options)

    def session_for(self, stock: Any) -> Session:
        sessions = _sessions_of(stock)
        session = next((one for one in sessions if one.settings == self._settings), None)
        if session is None:
            hooks = inventory.SessionHooks()
            sessions.append(
                session := Session(None, self.otelprof_options, hooks, guests_only=True)
            )
            session.start(paused=True)
        return session

    def __call__(self, stock: Any) -> None:
        if isinstance(stock, DrivenProfile):
            return
        with guard("shipping a window"):
            save = functools.partial(save_window, stock)
            self.session_for(stock).close_guest_window(save, getattr(stock, "step_num", 0))
            if getattr(stock, _STOPPED, False):
                _finish(stock)


def _sessions_of(stock: Any) -> list[Session]:
    """One for each set of settings that its handlers have."""
    sessions: list[Session] = vars(stock).setdefault(_SESSIONS, [])
    return sessions


def _finish(stock: Any) -> None:
    for session in vars(stock).pop(_SESSIONS, ()):
        session.stop()


def _expect_a_handler(stock: Any) -> None:
    """A handler may hide inside the user's own, so the newest one stands in for an unknown one."""
    given = getattr(stock, "on_trace_ready", None)
    if given is not None and not _sessions_of(stock) and not isinstance(stock, DrivenProfile):
        candidates = [given] if isinstance(given, _Handler) else list(_handlers.values())
        if candidates:
            candidates[-1].session_for(stock)


def follow_start(start_trace: Any, patch: Patch) -> Any:
    def start_window(self: Any) -> None:
        with guard("following a torch profiler"):
            setattr(self, _STOPPED, False)
            _expect_a_handler(self)
            for session in _sessions_of(self):
                session.open_guest_window(Bridge(enter_range, leave_range))
        start_trace(self)

    return start_window


def follow_stop(stop_trace: Any, patch: Patch) -> Any:
    def stop_window(self: Any) -> None:
        with guard("following a torch profiler"):
            for session in _sessions_of(self):
                session.leave_guest_window()
        stop_trace(self)

    return stop_window


def follow_end(stop: Any, patch: Patch) -> Any:
    def stop_and_deliver(self: Any) -> None:
        try:
            stop(self)
        finally:
            with guard("waiting for delivery"):
                setattr(self, _STOPPED, True)
                _finish(self)

    return stop_and_deliver


def otlp_trace_handler(**settings: Unpack[Options]) -> Callable[[Any], None]:
    """An `on_trace_ready` for a stock `torch.profiler.profile`. Takes otelprof's settings.

    It ships windows with their ranges. Metrics, phases, slow steps and hangs need
    `otelprof.torch.profile`.
    """
    handler = _Handler(settings)
    _handlers[id(handler)] = handler
    inventory.hold(_Handler, TRACE_HANDLER)
    return handler
