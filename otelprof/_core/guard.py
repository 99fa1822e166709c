"""The one boundary that keeps our faults out of the job, and our way of telling the user."""

import logging
import os
import signal
import traceback
from types import FrameType, TracebackType

from otelprof._core.secrets import mask_passwords
from otelprof._core.threads import listed_thread, unlist_thread

log = logging.getLogger("otelprof")

# The test suite sets this, so that a swallowed bug fails a test.
_STRICT = os.environ.get("_OTELPROF_STRICT") == "1"
_said: set[str] = set()


def warn(message: str) -> None:
    listed = listed_thread()
    try:
        log.warning("otelprof: %s", mask_passwords(message))
    finally:
        if listed is None:  # Logging asks for the thread's name, which lists it.
            unlist_thread()


def warn_once(topic: str, message: str) -> None:
    """Warn the first time `topic` comes up. Topics must come from a bounded set."""
    if topic not in _said:
        _said.add(topic)
        warn(message)


def raised_by_signal(error: BaseException) -> bool:
    """The job's signal handlers run in the middle of our code, and their exceptions are its own."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    if not frames:
        return False
    handlers = set()
    for number in signal.valid_signals():
        handler: object = signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        for function in (handler, type(handler).__call__):
            handlers.add(getattr(function, "__code__", None))
    return any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in frames)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler is passed the frame that it interrupts. This finds one that has unset itself."""
    for value in frame.f_locals.values():
        for argument in value[-1:] if type(value) is tuple else (value,):
            if argument is frame.f_back and argument is not None:
                return True
    return False


def pass_on_if_signalled(error: BaseException) -> None:
    if raised_by_signal(error):
        raise error


class ignoring:
    """`contextlib.suppress`, but a signal handler's exception goes on, whatever its type."""

    __slots__ = ("_kinds",)

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        return isinstance(error, self._kinds) and not raised_by_signal(error)


class guard:
    """Absorb an `Exception` from our own code and report it once. Never wrap the user's code."""

    __slots__ = ("_doing",)

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception) or _STRICT or raised_by_signal(error):
            return False
        warn_once(self._doing, f"{self._doing} failed, and the job goes on: {error!r}")
        return True
