"""The one boundary that keeps our faults out of the job, and our way of telling the user."""

import logging
import os
import signal
import traceback
from types import TracebackType

from otelprof._secrets import mask_passwords

log = logging.getLogger("otelprof")

# The test suite sets this, so that a swallowed bug fails a test.
_STRICT = os.environ.get("_OTELPROF_STRICT") == "1"
_said: set[str] = set()


def warn(message: str) -> None:
    log.warning("otelprof: %s", mask_passwords(message))


def warn_once(topic: str, message: str) -> None:
    """Warn the first time `topic` comes up. Topics must come from a bounded set."""
    if topic not in _said:
        _said.add(topic)
        warn(message)


def raised_by_signal(error: BaseException) -> bool:
    """The job's signal handlers run in the middle of our code, and their exceptions are its own."""
    codes = set()
    for number in signal.valid_signals():
        handler: object = signal.getsignal(number)
        handler = getattr(handler, "func", handler)
        for function in (handler, type(handler).__call__):
            codes.add(getattr(function, "__code__", None))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def pass_on_if_signalled(error: BaseException) -> None:
    if raised_by_signal(error):
        raise error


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
