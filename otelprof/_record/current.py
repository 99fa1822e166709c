"""What is recording in this process right now."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from otelprof._record.compiling import quickest_compiling
from otelprof._record.tasks import quickest_running_loop
from otelprof._spool import writer as journals
from otelprof._spool.writer import Journal

if TYPE_CHECKING:
    from otelprof._record.bridge import Bridge
    from otelprof._record.session import Session


class Current:
    __slots__ = (
        "bridge",
        "compiling",
        "journal",
        "running_loop",
        "session",
        "shadowed",
        "stepping_thread",
        "timed_devices",
    )

    def __init__(self) -> None:
        # Those in use while steps are timed on a device's clock.
        self.timed_devices: list[int] = []
        self.clear()

    def clear(self) -> None:
        self.timed_devices.clear()
        self.journal: Journal | None = None
        self.session: Session | None = None
        # The thread that began the session's current period.
        self.stepping_thread = 0
        self.compiling: Callable[[], bool] = quickest_compiling()
        self.running_loop: Callable[[], object] = quickest_running_loop()
        # Set while a framework's profiler records.
        self.bridge: Bridge | None = None
        # Profilers nest: the newest takes the ranges, and hands them back when it stops.
        self.shadowed: list[tuple[Journal, Session | None, int]] = []

    def push(self, journal: Journal, session: "Session | None") -> None:
        self.compiling, self.running_loop = quickest_compiling(), quickest_running_loop()
        with journals.lock:
            if self.journal is not None:
                self.shadowed.append((self.journal, self.session, self.stepping_thread))
            self.journal, self.session = journal, session

    def pop(self, journal: Journal) -> None:
        with journals.lock:
            self.shadowed = [entry for entry in self.shadowed if entry[0] is not journal]
            if self.journal is journal:
                before = self.shadowed.pop() if self.shadowed else (None, None, 0)
                self.journal, self.session, self.stepping_thread = before


current = Current()

# A forked child shares the mapping but not the position in it, so it must never write.
os.register_at_fork(after_in_child=current.clear)
