"""NVTX's push and pop: a stack of open ranges for each domain, in each thread or asyncio task."""

import threading
import weakref

from otelprof._core import attributes as names
from otelprof._core.guard import warn_once
from otelprof._core.model import Attributes
from otelprof._record.current import current
from otelprof._record.ranges import Range, named
from otelprof._record.tasks import running_task
from otelprof._spool.writer import Journal

UNDERFLOW = -1
# Past these depths, pops are taken to be missing. Each open range shows in every later step.
MAX_OPEN = 1024
MAX_OPEN_BETWEEN_STEPS = 16

_UNFINISHED: Attributes = ((names.UNFINISHED, True),)


def complain(message: str) -> None:
    """One warning in all, because one unpaired call usually causes others."""
    if current.journal is not None:
        warn_once("nvtx", message)


class Stack:
    __slots__ = ("__weakref__", "_given_up", "_open")

    def __init__(self) -> None:
        # Each range, the journal that has its beginning, and whether another library pushed it.
        self._open: list[tuple[Range | None, Journal | None, bool]] = []
        self._given_up = 0
        _stacks.add(self)

    def push(self, message: str | None, attributes: Attributes = (), captured: bool = False) -> int:
        """Returns the new range's depth. With no message it only holds its place."""
        self.limit(MAX_OPEN - 1)
        journal = current.journal
        opened = None
        if journal is not None and message is not None:
            opened = named(message)
            if attributes:
                opened.begin(attributes)
            else:
                opened.__enter__()
        self._open.append((opened, journal, captured))
        return self._given_up + len(self._open) - 1

    def pop(self, error: BaseException | None = None) -> int:
        """Returns the ended range's depth, or `UNDERFLOW`."""
        if not self._open:
            if not self._given_up:
                return UNDERFLOW
            self._given_up -= 1
            return self._given_up
        opened, journal, _ = self._open.pop()
        if opened is not None and journal is current.journal:
            opened.__exit__(None if error is None else type(error), error, None)
        return self._given_up + len(self._open)

    def limit(self, most: int) -> None:
        """If more than `most` ranges are open, end them all as unfinished, and keep their count."""
        if len(self._open) <= most:
            return
        leaked, self._open = self._open, []
        self._given_up += len(leaked)
        complain(
            f"{len(leaked)} NVTX ranges are open in one thread, so a pop seems to be missing. "
            "They end here, marked as unfinished. Pair each push with a pop"
        )
        for opened, journal, _ in reversed(leaked):
            if opened is not None and journal is current.journal:
                opened.end(_UNFINISHED)

    def forget_captured(self) -> None:
        self._open = [entry for entry in self._open if not entry[2]]


class _Domains(dict[str | None, Stack]):
    def __missing__(self, domain: str | None) -> Stack:
        stack = self[domain] = Stack()
        return stack


class _ThreadDomains(threading.local):
    def __init__(self) -> None:
        self.domains = _Domains()


_stacks: "weakref.WeakSet[Stack]" = weakref.WeakSet()
# Its references, which C alone can count and copy.
in_use: "set[weakref.ref[Stack]]" = _stacks.data  # type: ignore[attr-defined]
_thread = _ThreadDomains()
_tasks: "weakref.WeakKeyDictionary[object, _Domains]" = weakref.WeakKeyDictionary()


def domains() -> _Domains:
    """The caller's stacks. `None` is the default domain."""
    task = running_task()
    return _thread.domains if task is None else _tasks.setdefault(task, _Domains())


def end_leaked() -> None:
    for stack in list(domains().values()):
        stack.limit(MAX_OPEN_BETWEEN_STEPS)


def forget_captured() -> None:
    """Once other libraries' pops are no longer seen, their pushes must not stay."""
    for reference in in_use.copy():
        if stack := reference():
            stack.forget_captured()
