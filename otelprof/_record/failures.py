"""What is recorded of an exception."""

import functools
import itertools
import linecache
import sys
import threading
from collections import deque
from collections.abc import Iterator
from types import TracebackType

from otelprof._core.guard import ignoring
from otelprof._core.secrets import mask_passwords
from otelprof._record.values import MAX_TEXT_CHARS, text
from otelprof._spool.records import Failure

_STACK_FRAMES = 20
_SHORT_TRACEBACK = 64
_STEERING = (GeneratorExit, StopIteration, StopAsyncIteration)


class _Latest(threading.local):
    """Only ids are kept, as an exception holds its frames' tensors."""

    error = traceback = 0
    failure = Failure("", "", "")


_latest = _Latest()


def failure_of(error: BaseException | None) -> Failure | None:
    """Exceptions that only steer control flow are no failure."""
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", ())
    if error is None or isinstance(error, (_STEERING, cancelled)):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    kind = type(error)
    name = text(f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    message = "<unprintable>"
    with ignoring(Exception):
        message = text(mask_passwords(str(error)[: 2 * MAX_TEXT_CHARS]))
    if not _seen_further_in(error, name, message):
        frames = "".join(map(_frame_text, deque(_entries(error), _STACK_FRAMES)))
        # Backends cut long values at the end, which is where a traceback says most.
        stack = text(frames[-(MAX_TEXT_CHARS - 256) :] + f"{name}: {message}")
        _latest.failure = Failure(name, message, stack)
    _latest.error, _latest.traceback = id(error), id(error.__traceback__)
    return _latest.failure


def _seen_further_in(error: BaseException, name: str, message: str) -> bool:
    """A long traceback ends the same for every range that it crosses, so one walk serves all."""
    failure = _latest.failure
    if (_latest.error, failure.type, failure.message) != (id(error), name, message):
        return False
    outermost = list(map(id, itertools.islice(_entries(error), _SHORT_TRACEBACK)))
    return len(outermost) == _SHORT_TRACEBACK and _latest.traceback in outermost[:-_STACK_FRAMES]


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _frame_text(entry: TracebackType) -> str:
    code = entry.tb_frame.f_code
    return _line_text(code.co_filename, entry.tb_lineno or 0, code.co_name)


@functools.lru_cache(maxsize=1024)
def _line_text(file: str, line: int, function: str) -> str:
    source = mask_passwords(linecache.getline(file, line).strip())
    return f'  File "{file}", line {line}, in {function}\n' + (f"    {source}\n" if source else "")
