"""`otlp_trace_handler`: ships the windows of a stock `torch.profiler.profile`."""

import atexit
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Unpack

from otelprof._core.guard import guard
from otelprof._core.settings import Options
from otelprof._hooks import surroundings
from otelprof._hooks.torch.export import allow_repeated_export, save_window
from otelprof._hooks.torch.profiler import profile
from otelprof._hooks.torch.windows import enter_range, leave_range
from otelprof._record.bridge import Bridge
from otelprof._record.current import current
from otelprof._record.recording import Recording
from otelprof._record.session import checked_settings, open_recording
from otelprof._record.tables import lane_number
from otelprof._spool.records import Began, Ended, WindowClosed

_Stock = torch.profiler.profile
_FEEDS, _STOPPED = "_otelprof_feeds", "_otelprof_stopped"

_handlers: "weakref.WeakValueDictionary[int, _Handler]" = weakref.WeakValueDictionary()


class _Feed:
    """The recording of one stock profiler. Ranges go to it while a window is open."""

    def __init__(self, handler: "_Handler", recording: Recording) -> None:
        self.handler, self._recording = handler, recording
        self._window = 0
        self._unsaved = False
        self._bridge: Bridge | None = None
        atexit.register(self.finish)

    def begin_window(self) -> None:
        if self._recording.inherited:
            return
        self._forget_unsaved()
        self._window += 1
        self._unsaved = True
        journal = self._recording.journal
        offset_ns = time.time_ns() - time.monotonic_ns()
        journal.note(Began(None, 0, lane_number(), offset_ns, window=self._window))
        # Under an otelprof profiler, ranges are already being shipped.
        if current.journal is None:
            current.push(journal, None)
            current.bridge = self._bridge = Bridge(enter_range, leave_range)

    def end_window(self) -> None:
        if self._recording.inherited:
            return
        if self._bridge is not None:
            current.bridge = None
            self._bridge.close()
            self._bridge = None
            current.pop(self._recording.journal)
        self._recording.journal.note(Ended(None))

    def save_window(self, stock: Any) -> None:
        if self._recording.inherited:
            return
        self._window += not self._unsaved
        self._unsaved = False
        self._recording.settle_identity()
        self._recording.save_window(
            self._window,
            functools.partial(save_window, stock),
            steps_before=getattr(stock, "step_num", 0),
        )

    def finish(self) -> None:
        atexit.unregister(self.finish)
        if not self._recording.inherited:
            self.end_window()
            self._forget_unsaved()
            self._recording.finish(time.monotonic() + self.handler.settings.shutdown_timeout_s)

    def _forget_unsaved(self) -> None:
        if self._unsaved:
            self._recording.journal.note(WindowClosed(self._window))
            self._unsaved = False


class _Handler:
    def __init__(self, options: Options) -> None:
        self.otelprof_options = options
        self.settings = checked_settings(options)

    def open_feed(self) -> _Feed | None:
        recording = open_recording(self.settings, surroundings.find_group)
        return None if recording is None else _Feed(self, recording)

    def __call__(self, stock: Any) -> None:
        if isinstance(stock, profile):
            return
        with guard("shipping a window"):
            feeds = _feeds_of(stock)
            feed = next((feed for feed in feeds if feed.handler.settings == self.settings), None)
            if feed is None and (feed := self.open_feed()):
                feeds.append(feed)
            if feed is not None:
                feed.save_window(stock)
            if getattr(stock, _STOPPED, False):
                _finish(stock)


def _feeds_of(stock: Any) -> list[_Feed]:
    """One for each set of settings that its handlers have."""
    feeds: list[_Feed] = vars(stock).setdefault(_FEEDS, [])
    return feeds


def _finish(stock: Any) -> None:
    for feed in vars(stock).pop(_FEEDS, ()):
        feed.finish()


def _expect_a_handler(stock: Any) -> None:
    """A handler may hide inside the user's own, so the newest one stands in for an unknown one."""
    given = getattr(stock, "on_trace_ready", None)
    if given is not None and not _feeds_of(stock) and not isinstance(stock, profile):
        candidates = [given] if isinstance(given, _Handler) else list(_handlers.values())
        if candidates and (feed := candidates[-1].open_feed()):
            _feeds_of(stock).append(feed)


@functools.cache
def _follow_stock_profilers() -> None:
    """A handler hears only of a window's end. We also need its start, and the profiler's end."""
    start_trace, stop_trace, stop = _Stock.start_trace, _Stock.stop_trace, _Stock.stop

    @functools.wraps(start_trace)
    def start_window(self: Any) -> None:
        with guard("following a torch profiler"):
            setattr(self, _STOPPED, False)
            _expect_a_handler(self)
            for feed in _feeds_of(self):
                feed.begin_window()
        start_trace(self)

    @functools.wraps(stop_trace)
    def stop_window(self: Any) -> None:
        with guard("following a torch profiler"):
            for feed in _feeds_of(self):
                feed.end_window()
        stop_trace(self)

    @functools.wraps(stop)
    def stop_and_deliver(self: Any) -> None:
        try:
            stop(self)
        finally:
            with guard("waiting for delivery"):
                setattr(self, _STOPPED, True)
                _finish(self)

    _Stock.start_trace, _Stock.stop_trace, _Stock.stop = start_window, stop_window, stop_and_deliver


def otlp_trace_handler(**settings: Unpack[Options]) -> Callable[[Any], None]:
    """An `on_trace_ready` for a stock `torch.profiler.profile`. Takes otelprof's settings.

    It ships windows with their ranges. Metrics, phases, slow steps and hangs need
    `otelprof.torch.profile`.
    """
    handler = _Handler(settings)
    _handlers[id(handler)] = handler
    allow_repeated_export()
    _follow_stock_profilers()
    return handler
