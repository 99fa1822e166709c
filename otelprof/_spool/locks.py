"""Liveness as file locks: they end with their process, and work between containers."""

import fcntl
import os
import time
from pathlib import Path

from otelprof._spool.folder import open_file

_held: set["Lock"] = set()


class Lock:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        _held.add(self)

    @property
    def orphaned(self) -> bool:
        """Its file was deleted, so it keeps nobody out."""
        return self not in _held or os.fstat(self._descriptor).st_nlink == 0

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def acquire(path: Path) -> Lock | None:
    """Take the lock, or return `None` if another process has it."""
    return _take(open_file(path, os.O_RDWR | os.O_CREAT))


def acquire_folder(path: Path) -> Lock | None:
    """The same for a folder, which needs no room on the disk."""
    return _take(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def _take(descriptor: int) -> Lock | None:
    # `is_held` takes the lock for an instant, so one refusal proves nothing.
    for _ in range(3):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.005)
        except OSError:
            os.close(descriptor)
            raise
        else:
            return Lock(descriptor)
    os.close(descriptor)
    return None


def is_held(path: Path) -> bool:
    try:
        descriptor = open_file(path)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def release_inherited() -> None:
    """For a forked child, which would make a dead job look alive if it kept the descriptors."""
    for lock in list(_held):
        lock.release()
