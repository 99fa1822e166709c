"""Starts the job's own shipper, and starts it again if it dies."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from otelprof._guard import warn_once
from otelprof._settings import Settings
from otelprof._spool import folder

# The job's import path comes along, for `exporter="module:factory"` and for uninstalled checkouts.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from otelprof._shipper.process import main; main(sys.argv[1])"
)
_NO_DEVICES = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")
_FREE_RESTARTS = 5
_HEALTHY_AFTER_S = 10.0
_LONGEST_DELAY_S = 60.0


class ShipperProcess:
    def __init__(self, spool: Path, settings: Settings, prints: bool) -> None:
        """A shipper that `prints` spans to the console gets the job's standard output."""
        self._spool, self._settings, self._prints = spool, settings, prints
        self._environment = {**os.environ, **_NO_DEVICES}
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at: float | None = None
        self._not_before = 0.0
        self._early_ends = 0

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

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
            warn_once("shipper-start", f"the shipper cannot start: {error}")

    def last_words(self) -> str:
        with contextlib.suppress(OSError, IndexError):
            log = folder.read_file(self._spool / folder.SHIPPER_LOG)
            return log.splitlines()[-1].decode(errors="replace")
        return "it left no message"

    def release(self) -> None:
        """Stop looking after it. A thread collects its exit status, so no zombie stays."""
        if self._process is not None and self.running:
            with contextlib.suppress(RuntimeError):  # No new threads while Python exits.
                threading.Thread(
                    target=self._process.wait, name="otelprof-reap", daemon=True
                ).start()

    def _start(self) -> None:
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            log = folder.open_file(self._spool / folder.SHIPPER_LOG, flags)
        except OSError:
            log = os.open(os.devnull, os.O_WRONLY)
        try:
            paths = [os.path.abspath(path) for path in sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(self._spool), *paths],
                stdin=subprocess.PIPE,
                stdout=None if self._prints else log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )
        finally:
            os.close(log)
        # Through a pipe, because the settings can hold headers.
        assert self._process.stdin is not None
        with self._process.stdin as pipe:
            pipe.write(json.dumps(dataclasses.asdict(self._settings)).encode() + b"\n")
