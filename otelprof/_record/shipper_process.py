"""Starts the job's own shipper, and starts it again if it dies."""

import dataclasses
import json
import os
import posix
import site
import sys
import sysconfig
import time
from pathlib import Path

from otelprof._core.guard import ignoring, pass_on_if_signalled, warn_once
from otelprof._core.imports import PACKAGE_HOME, script_folder
from otelprof._core.settings import Settings
from otelprof._spool import folder

# The shipper's parent ends at once, so that the job has no child for `os.wait()` to wait for.
# Of the job's descriptors, only the first four go along.
_DETACH = """
import os, sys
if not os.fork():
    os.setsid()
    os.closerange(4, os.sysconf("SC_OPEN_MAX"))
    os.execv(sys.argv[1], sys.argv[1:])
"""
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from otelprof._ship.process import main; main(sys.argv[1])"
)
_NO_DEVICES = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")
_FREE_RESTARTS = 5
_HEALTHY_AFTER_S = 10.0
_LONGEST_DELAY_S = 60.0


def _import_path(needs_jobs_modules: bool) -> list[str]:
    """The job's, for packages that only it can find. None of its files may pass for a library."""
    paths = [os.path.abspath(path) for path in sys.path]
    standard = sysconfig.get_path("stdlib")
    libraries = (*site.getsitepackages(), site.getusersitepackages())
    ordered = [path for path in paths if path.startswith(standard) and path not in libraries]
    ordered += [PACKAGE_HOME, *(path for path in paths if path in libraries)]
    own = () if needs_jobs_modules else (script_folder(), os.path.abspath(""))
    return list(dict.fromkeys(ordered + [path for path in paths if path not in own]))


class ShipperProcess:
    def __init__(self, spool: Path, settings: Settings, prints: bool) -> None:
        """A shipper that `prints` spans to the console gets the job's standard output."""
        self._spool, self._settings, self._prints = spool, settings, prints
        self._environment = {**os.environ, **_NO_DEVICES}
        self._path = _import_path(needs_jobs_modules=":" in (settings.exporter or ""))
        # The reading end of a pipe that the shipper holds open, and never writes to.
        self._lifeline: int | None = None
        self._started_at: float | None = None
        self._not_before = 0.0
        self._early_ends = 0

    @property
    def running(self) -> bool:
        if self._lifeline is None:
            return False
        with ignoring(BlockingIOError):
            return bool(posix.read(self._lifeline, 1))
        return True

    def keep_running(self) -> None:
        now = time.monotonic()
        if self.running:
            return
        if self._started_at is not None:
            healthy = now - self._started_at >= _HEALTHY_AFTER_S
            self._started_at, self._early_ends = None, 0 if healthy else self._early_ends + 1
            if self._early_ends >= _FREE_RESTARTS:
                delay = 2.0 ** min(self._early_ends - _FREE_RESTARTS, 8)
                self._not_before = now + min(delay, _LONGEST_DELAY_S)
                warn_once("shipper-ends", f"the shipper keeps ending: {self.last_words()}")
        if now < self._not_before:
            return
        self._started_at = now
        try:
            self._start()
        except OSError as error:
            pass_on_if_signalled(error)
            warn_once("shipper-start", f"the shipper cannot start: {error}")

    def last_words(self) -> str:
        with ignoring(OSError, IndexError):
            log = folder.read_file(self._spool / folder.SHIPPER_LOG)
            return log.splitlines()[-1].decode(errors="replace")
        return "it left no message"

    def release(self) -> None:
        """Stop looking after it."""
        lifeline, self._lifeline = self._lifeline, None
        if lifeline is not None:
            posix.close(lifeline)

    def _start(self) -> None:
        self.release()
        self._lifeline, held = os.pipe()
        os.set_blocking(self._lifeline, False)
        source, feed = os.pipe()
        # Through a pipe, because the settings can hold headers.
        with open(feed, "wb") as pipe:
            try:
                self._spawn(source, held)
            finally:
                posix.close(source)
                posix.close(held)
            pipe.write(json.dumps(dataclasses.asdict(self._settings)).encode() + b"\n")

    def _spawn(self, source: int, held: int) -> None:
        """This calls `posix`, because gevent's `os` and `subprocess` work on its thread alone."""
        log = None
        with ignoring(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            log = folder.open_file(self._spool / folder.SHIPPER_LOG, flags)
        log = os.open(os.devnull, os.O_WRONLY) if log is None else log
        places = {0: source, **({} if self._prints else {1: log}), 2: log, 3: held}
        shipper = [sys.executable, "-c", _BOOTSTRAP, str(self._spool), *self._path]
        try:
            parent = posix.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", "-c", _DETACH, *shipper],
                self._environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, given, at) for at, given in places.items()],
                setpgroup=0,
                setsigmask=(),
            )
        finally:
            posix.close(log)
        with ignoring(ChildProcessError):  # The job ignores SIGCHLD, or was quicker.
            posix.waitpid(parent, 0)
