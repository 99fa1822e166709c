"""The thread that empties outboxes, so that reading a journal never waits for delivery."""

import threading
import time

from otelprof._destination import Destination
from otelprof._guard import warn, warn_once
from otelprof._ship.courier import Courier, open_courier
from otelprof._shipper.outbox import Outbox

_SILENT_AFTER_S = 2.0


class Sender:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.outboxes: list[Outbox] = []
        # Why the latest attempt failed, until one succeeds.
        self.failure: str | None = None
        self.progressed_at = time.monotonic()
        self._asked_at: float | None = None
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
        courier = open_courier(self._destination)
        while not self._closing.is_set():
            self._wake.clear()
            # One request each in turn, so that no rank's window holds up another's hang.
            if not sum(self._send_one(courier, outbox) for outbox in list(self.outboxes)):
                self._wake.wait()
        courier.close()

    def _send_one(self, courier: Courier, outbox: Outbox) -> bool:
        if self._closing.is_set() or (request := outbox.take()) is None:
            return False
        self._asked_at = time.monotonic()
        receipt = courier.deliver(request, self._keep_trying)
        self._asked_at = None
        outbox.settle(receipt)
        if receipt.unsent is None:
            if self.failure is not None:
                warn("delivery works again")
            self.failure, self.progressed_at = None, time.monotonic()
            if receipt.problem:
                warn_once("refused" if receipt.rejected else "receiver", receipt.problem)
        return True

    def _keep_trying(self, problem: str, delay_s: float) -> bool:
        if self.failure is None:
            warn(f"spans wait in the spool: {problem}")
        self.failure = problem
        return not self._closing.wait(delay_s)
