"""Removes what ended jobs left unsent, but only when it is old or the disk is nearly full."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from otelprof._core.errors import InputError
from otelprof._ship.follower import Follower, claim
from otelprof._spool import folder, locks
from otelprof._spool.records import SEGMENT_BYTES

KEEP_DAYS = 7
# Data goes while the free space is below both a number of bytes and a share of the disk.
_OPERATORS_GO_BELOW = (256 << 20, 0.10)
_SPOOLS_GO_BELOW = (32 << 20, 0.05)
# Spools that go together share a line in the log. Each holds a file open until then.
_SPOOLS_PER_LINE = 128


class Listener(Protocol):
    """A log that is told of each loss. Nothing is removed while it is not `listening`."""

    @property
    def listening(self) -> bool: ...

    def say(self, message: str) -> None: ...


class Cleanup:
    """`let_go` is called before a spool is touched, for a caller that may be holding it."""

    def __init__(
        self, root: Path, listener: Listener, let_go: Callable[[Path], None] = lambda _: None
    ) -> None:
        self._root, self._listener, self._let_go = root, listener, let_go

    def remove_old(self, spools: Iterable[Path]) -> None:
        old = [spool for spool in spools if _age_days(spool) > KEEP_DAYS]
        for first in range(0, len(old), _SPOOLS_PER_LINE):
            followers = self._claimed(old[first : first + _SPOOLS_PER_LINE])
            self._remove(followers, f"unsent spans are kept for {KEEP_DAYS} days")

    def finish_removals(self) -> None:
        """A process can be killed while it removes a spool, or before it has made one."""
        for name in folder.file_sizes(self._root, folder.REMOVED_PREFIX):
            shutil.rmtree(self._root / name, ignore_errors=True)
        for name in folder.file_sizes(self._root, folder.SPOOL_PREFIX):
            path = self._root / name
            if not os.path.lexists(path / folder.MANIFEST) and _age_days(path) > KEEP_DAYS:
                shutil.rmtree(path, ignore_errors=True)

    def free_disk(self, spools: Iterable[Path]) -> None:
        """Operators go first, then whole spools, oldest first, until there is room."""
        if not self._is_short(*_OPERATORS_GO_BELOW):
            return
        # One rank does it for all, or each would remove as much as is needed.
        if (lock := locks.acquire_folder(self._root)) is None:
            return
        try:
            oldest_first = sorted(spools, key=_age_days, reverse=True)
            self._remove_operators(list(filter(_has_operators, oldest_first)))
            for spool in oldest_first:
                if self._is_short(*_SPOOLS_GO_BELOW):
                    self._remove(self._claimed([spool]), "the disk is nearly full")
        finally:
            lock.release()

    def _is_short(self, least_bytes: int, least_share: float) -> bool:
        disk = shutil.disk_usage(self._root)
        # Some file systems give no size.
        least = max(min(least_bytes, disk.total * least_share), 2 * SEGMENT_BYTES)
        return disk.total > 0 and disk.free < least

    def _remove_operators(self, spools: list[Path]) -> None:
        why = "the disk is nearly full"

        def needed(spool: Path) -> bool:
            short = self._listener.listening and self._is_short(*_OPERATORS_GO_BELOW)
            return short and _has_operators(spool)

        for follower in self._claimed(filter(needed, spools)):
            spans = windows = 0
            try:
                while needed(follower.spool) and (lost := follower.give_up_operators(why)):
                    spans, windows = spans + lost[0], windows + lost[1]
            finally:
                follower.release()
            if spans or windows:
                unread = f", and those of {windows} unread window(s)," if windows else ""
                self._listener.say(
                    f"dropped {spans:,} unsent spans of operators{unread} from the abandoned "
                    f"spool {follower.spool}: {why}. Its steps and ranges remain"
                )

    def _remove(self, followers: Iterable[Follower], why: str) -> None:
        held, spans, said = [], 0, False
        try:
            for follower in followers:
                held.append(follower)
                spans += follower.count_undelivered(lambda: self._listener.listening)
            if held and self._listener.listening:
                self._listener.say(
                    f"removed {len(held)} abandoned spool(s) with {spans:,} unsent spans "
                    f"from {self._root}: {why}"
                )
                said = True
        finally:
            for follower in held:
                follower.release(remove=said)

    def _claimed(self, spools: Iterable[Path]) -> Iterator[Follower]:
        """A spool that is in use, foreign, damaged or of a newer format is left alone."""
        for spool in spools:
            follower = None
            with contextlib.suppress(InputError, OSError):
                if self._listener.listening and not locks.is_held(spool / folder.JOB_LOCK):
                    self._let_go(spool)
                    follower = claim(spool)
            if follower is not None:
                yield follower


def _age_days(spool: Path) -> float:
    try:
        return (time.time() - spool.lstat().st_mtime) / 86_400
    except OSError:
        return 0.0


def _has_operators(spool: Path) -> bool:
    names = folder.file_sizes(spool)
    return any(n.startswith(folder.WINDOW_PREFIX) or n.endswith("-detail") for n in names)
