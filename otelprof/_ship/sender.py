"""The thread that empties outboxes, so that reading a journal never waits for delivery."""

import threading
import time
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from otelprof._core.destination import Destination
from otelprof._core.guard import warn, warn_once
from otelprof._core.limits import unset_bad_limits
from otelprof._otlp.exporter import Exporter, open_exporter
from otelprof._spool.notices import post_notice
from otelprof._spool.outbox import Outbox

_SILENT_AFTER_S = 2.0
# A receiver that denies only some requests must not fill the job's log.
_TELL_EVERY_S = 300.0


class Sender:
    def __init__(self, destination: Destination) -> None:
        unset_bad_limits()  # Before any thread of a shipper loads the SDK, for spans or metrics.
        self._destination = destination
        self.outboxes: list[Outbox] = []
        # Why the latest attempt failed, until one succeeds.
        self.failure: str | None = None
        self.progressed_at = time.monotonic()
        self._asked_at: float | None = None
        # When each job was last told of a denial, and those that have not heard of its end.
        self._told_at: WeakKeyDictionary[Outbox, float] = WeakKeyDictionary()
        self._told: WeakSet[Outbox] = WeakSet()
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="otelprof-send", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        asked_at = self._asked_at
        if self.failure is None and asked_at and time.monotonic() - asked_at > _SILENT_AFTER_S:
            otlp = self._destination.exporter == "otlp"
            return f"{self._destination.endpoint if otlp else 'the exporter'} has not answered"
        return self.failure

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def wake(self) -> None:
        self._wake.set()

    def close(self, timeout_s: float) -> None:
        """Waits for the request in flight, and for an SDK exporter to flush."""
        self._closing.set()
        self._wake.set()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        exporter = open_exporter(self._destination)
        while not self._closing.is_set():
            self._wake.clear()
            # One request each in turn, so that no rank's window holds up another's hang.
            if not sum(self._send_one(exporter, outbox) for outbox in list(self.outboxes)):
                self._wake.wait()
        exporter.close()

    def _send_one(self, exporter: Exporter, outbox: Outbox) -> bool:
        if self._closing.is_set() or (request := outbox.take()) is None:
            return False
        self._asked_at = time.monotonic()
        receipt = exporter.deliver(request, partial(self._keep_trying, exporter))
        self._asked_at = None
        outbox.settle(receipt)
        if receipt.unsent is None:
            if self.failure is not None:
                warn("delivery works again")
                self._tell_of_recovery()
            self.failure, self.progressed_at = None, time.monotonic()
            if receipt.problem:
                warn_once("refused" if receipt.rejected else "receiver", receipt.problem)
        return True

    def _keep_trying(self, exporter: Exporter, problem: str, delay_s: float) -> bool:
        if self.failure is None:
            warn(f"spans wait in the spool: {problem}")
        self.failure = problem
        if exporter.denied:
            self._tell_of_denial(problem)
        return not self._closing.wait(delay_s)

    def _tell_of_denial(self, problem: str) -> None:
        """An outage passes by itself, but this needs someone, so each job says it in its log."""
        now = time.monotonic()
        for outbox in list(self.outboxes):
            recent = outbox in self._told_at and now - self._told_at[outbox] < _TELL_EVERY_S
            if outbox not in self._told and not recent:
                self._told.add(outbox)
                self._told_at[outbox] = now
                post_notice(outbox._spool, f"spans wait in the spool and are retried: {problem}")

    def _tell_of_recovery(self) -> None:
        for outbox in list(self.outboxes):
            if outbox in self._told:
                post_notice(outbox._spool, "delivery works again")
        self._told.clear()
