"""The thread on which a framework's profiler runs. torch's can be stopped on no other."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from otelprof._core.threads import get_ident, is_main_thread, listed_thread, new_lock, start_hidden

_POLL_S = 0.02
_POLL_EVENTS = 256
_THREAD_BODY = getattr(vars(threading.Thread).get("_bootstrap_inner"), "__code__", None)


class ProfiledThread:
    """Made on that thread. While `is_due()`, it has the thread call `act`, wherever the job is.

    `act` is told whether the thread is about to end. `in_child` runs in a forked child, and is
    told whether this is the thread that forked.
    """

    def __init__(
        self,
        is_due: Callable[[], bool],
        act: Callable[[bool], None],
        in_child: Callable[[bool], None],
    ) -> None:
        self.is_due, self.act, self.in_child = is_due, act, in_child
        self._thread: Any = listed_thread()
        # An ident can be given out again as soon as its thread has ended.
        self._ids = get_ident(), threading.get_native_id()
        self._events_left = 0
        self._released = new_lock()
        self._released.acquire()

    @property
    def is_current(self) -> bool:
        return self._ids == (get_ident(), threading.get_native_id())

    def watch(self) -> None:
        _watched.append(self)
        if is_main_thread():
            start_hidden(self._poll)
            return
        # Python can interrupt only its main thread, so any other has to look for itself.
        if sys.getprofile() is None:
            sys.setprofile(self.on_event)
        if self._thread is not None:
            self._thread._delete = self._on_exit

    def release(self) -> None:
        """Call this on the thread."""
        if self in _watched:
            _watched.remove(self)
            self._released.release()
            if sys.getprofile() == self.on_event:
                sys.setprofile(None)
            if self._thread is not None:
                vars(self._thread).pop("_delete", None)

    def _poll(self) -> None:
        while not self._released.acquire(timeout=_POLL_S):
            if self.is_due():
                _interrupt_main_thread()

    def on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is _THREAD_BODY and event == "return":  # Python 3.10 calls no `_delete`.
            self._end()
        self._events_left -= 1
        if self._events_left < 0:
            self._events_left = _POLL_EVENTS
            act_if_due()

    def _on_exit(self) -> None:
        """`_delete` is the last thing that a `threading.Thread` runs."""
        try:
            self._end()
        finally:
            self._thread._delete()

    def _end(self) -> None:
        try:
            self.act(True)
        finally:
            self.release()


# This also keeps a window's handles alive if its thread never comes back to end them.
_watched: list[ProfiledThread] = []
_inherited: list[ProfiledThread] = []


def act_if_due() -> None:
    for thread in _watched[:]:
        if thread.is_current and thread.is_due():
            thread.act(False)


class Interruption:
    """Python's pending calls take a C function, and `PyObject_IsTrue` is one that calls this.

    A callback made by ctypes would swallow the exception of a signal handler that ran inside it.
    """

    def __bool__(self) -> bool:
        act_if_due()
        return False


_interruption = Interruption()


def _interrupt_main_thread() -> None:
    ctypes = sys.modules["ctypes"]  # Both frameworks import it.
    api = ctypes.pythonapi
    api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_interruption))


def forget_inherited() -> None:
    """For a forked child."""
    for thread in _watched[:]:
        forked_here = thread._ids[0] == get_ident()
        if forked_here:
            thread.release()
        thread.in_child(forked_here)
    # The other threads' handles must never be freed here either.
    _inherited.extend(_watched)
    _watched.clear()
