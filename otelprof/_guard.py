"""The one boundary that keeps our faults out of the job, and our way of telling the user."""

import logging
import os
from types import TracebackType

log = logging.getLogger("otelprof")

# The test suite sets this, so that a swallowed bug fails a test.
_STRICT = os.environ.get("_OTELPROF_STRICT") == "1"
_said: set[str] = set()


def warn(message: str) -> None:
    log.warning("otelprof: %s", message)


def warn_once(topic: str, message: str) -> None:
    """Warn the first time `topic` comes up. Topics must come from a bounded set."""
    if topic not in _said:
        _said.add(topic)
        warn(message)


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
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception) or _STRICT:
            return False
        warn_once(self._doing, f"{self._doing} failed, and the job goes on: {error!r}")
        return True
