"""Threads of ours in the job's process, which the job cannot list, join or signal."""

import _signal  # type: ignore[import-not-found]
import importlib.machinery
import importlib.util
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# A copy of our own, because gevent and eventlet replace the functions of the shared module.
_spec = importlib.machinery.ModuleSpec("_thread", importlib.machinery.BuiltinImporter)  # type: ignore[arg-type]
_thread: Any = importlib.util.module_from_spec(_spec)
importlib.machinery.BuiltinImporter.exec_module(_thread)

get_ident: Callable[[], int] = _thread.get_ident
new_lock: Callable[[], threading.Lock] = _thread.allocate_lock
new_reentrant_lock: Callable[[], "threading.RLock"] = _thread.RLock

# These report a fault of the thread itself, so they cannot wait.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_BLOCKED = signal.valid_signals() - _FAULTS


def with_signals_blocked(function: Callable[..., _Result], *args: object) -> _Result:
    """For a call that starts threads. They inherit the mask, and so take no signal."""
    # The C function, because a handler could raise on the way into the Python one.
    before = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        return function(*args)
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_hidden(target: Callable[[], object]) -> None:
    with_signals_blocked(_thread.start_new_thread, target, ())


def call_within(timeout_s: float, target: Callable[[], object]) -> bool:
    """Call on a hidden thread, for what may never return. False if it has not returned in time."""
    done = new_lock()
    done.acquire()

    def call() -> None:
        try:
            target()
        finally:
            done.release()

    start_hidden(call)
    return done.acquire(timeout=max(timeout_s, 0))


def is_main_thread() -> bool:
    return threading.get_native_id() == os.getpid()


def listed_thread() -> threading.Thread | None:
    """The calling thread. `current_thread` would list an unknown one with `threading` for good."""
    listed: dict[int, threading.Thread] = threading._active  # type: ignore[attr-defined]
    return listed.get(threading.get_ident())


def unlist_thread() -> None:
    threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
